#include "client/src/files/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <random>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::files {

namespace fs = std::filesystem;

AtomicFile::AtomicFile(fs::path path)
    : path_(std::move(path)),
      draft_path_(
          absolute(path_).replace_filename(fmt::format(".tensorbus-{:08x}", std::random_device()()))) {
  constexpr mode_t everyone_less_umask = 0666;
  std::error_code missing;
  const fs::file_status old = status(path_, missing);
  if (exists(old) && !is_regular_file(old))
    throw base::invalid("{} is not a regular file", base::quote(path_.native()));

  // A file with no name leaves nothing behind if this process is killed. NFS, for one, has no such files.
  file_ = base::Fd(
      open(draft_path_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, everyone_less_umask));
  if (!file_ && errno == EOPNOTSUPP) {
    file_ = base::Fd(open(draft_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, everyone_less_umask));
    draft_exists_ = static_cast<bool>(file_);
  }
  if (!file_) throw base::file_failure("create", path_);
  if (exists(old)) fchmod(file_.get(), static_cast<mode_t>(old.permissions() & fs::perms::all));
}

AtomicFile::~AtomicFile() {
  if (draft_exists_) unlink(draft_path_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0) throw base::file_failure("write", path_);
    bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

void AtomicFile::rewind() {
  if (lseek(file_.get(), 0, SEEK_SET) != 0) throw base::file_failure("write", path_);
}

void AtomicFile::commit() {
  if (fsync(file_.get()) != 0) throw base::file_failure("write", path_);
  const std::string unnamed = fmt::format("/proc/self/fd/{}", file_.get());
  if (!draft_exists_ &&
      linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, draft_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw base::file_failure("create", path_);
  }
  draft_exists_ = std::rename(draft_path_.c_str(), path_.c_str()) != 0;
  if (draft_exists_) throw base::file_failure("replace", path_);
  const int folder = open(draft_path_.parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder >= 0) fsync(base::Fd(folder).get());
}

}  // namespace tensorbus::files
