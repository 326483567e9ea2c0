#include "daemon/journal/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/errors.h"

namespace tensorbus::journal {

MappedFile::MappedFile() : file_(memfd_create("journal", MFD_CLOEXEC)) {
  if (!file_) throw base::system_failure("create the journal");
}

MappedFile::MappedFile(base::Fd file) : file_(std::move(file)) {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) throw base::system_failure("read the journal");
  map(static_cast<std::uint64_t>(status.st_size));
}

MappedFile::~MappedFile() { munmap(bytes_.data(), bytes_.size()); }

void MappedFile::resize(std::uint64_t size) {
  const auto before = static_cast<off_t>(bytes_.size());
  const auto after = static_cast<off_t>(size);
  if (after == before) return;
  if ((after > before ? TEMP_FAILURE_RETRY(fallocate(file_.get(), 0, before, after - before))
                      : ftruncate(file_.get(), after)) != 0) {
    throw base::system_failure("write the journal");
  }
  map(size);
}

void MappedFile::map(std::uint64_t size) {
  munmap(bytes_.data(), bytes_.size());
  bytes_ = {};
  if (size == 0) return;
  void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (start == MAP_FAILED) throw base::system_failure("map the journal");
  bytes_ = {static_cast<char*>(start), size};
}

}  // namespace tensorbus::journal
