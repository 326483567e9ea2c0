#include "tests/cuda/stand_in/backing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <random>

namespace stand_in {
namespace {

namespace fs = std::filesystem;
using tensorbus::base::Fd;

std::string prefix_of(Gpu gpu) { return "gpu" + std::to_string(gpu) + "-"; }

flock lock_for(Backing::Role role, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(role), .l_len = 1, .l_pid = 0};
}

Fd open_as(const fs::path& path, int flags, Backing::Role role) {
  Fd file(open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0666));
  flock lock = lock_for(role, F_RDLCK);
  require(file && fcntl(file.get(), F_OFD_SETLK, &lock) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  return file;
}

}  // namespace

Fd Backing::create(Gpu gpu, std::size_t bytes) {
  require(bytes <= gpu_bytes - std::min(gpu_bytes, used_bytes(gpu)), CUDA_ERROR_OUT_OF_MEMORY);
  std::random_device random;
  const std::string serial = std::to_string(random()) + "-" + std::to_string(random());
  // It gets its name once it is locked, or another process would take it for abandoned.
  Fd file = open_as(folder() / serial, O_CREAT | O_EXCL, Role::creator);
  const std::string junk(std::min<std::size_t>(bytes, 2 << 20), '\xA5');
  require(write(file.get(), junk.data(), junk.size()) > 0 &&
              ftruncate(file.get(), static_cast<off_t>(bytes)) == 0,
          CUDA_ERROR_OPERATING_SYSTEM);
  fs::rename(folder() / serial, folder() / (prefix_of(gpu) + serial));
  return file;
}

Fd Backing::import(const std::string& name) { return open_as(folder() / name, 0, Role::importer); }

bool Backing::is_held(const std::string& name, Role role) {
  const Fd file(open((folder() / name).c_str(), O_RDWR | O_CLOEXEC));
  flock lock = lock_for(role, F_WRLCK);
  return file && fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

std::size_t Backing::used_bytes(Gpu gpu) {
  std::size_t used = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder())) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix_of(gpu))) continue;
    std::error_code gone;
    if (!is_held(name, Role::creator) && !is_held(name, Role::importer)) fs::remove(entry, gone);
    const std::size_t bytes = fs::file_size(entry, gone);
    if (!gone) used += bytes;
  }
  return used;
}

Backing::Backing(int descriptor) {
  std::error_code unreadable;
  name = fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), unreadable).filename();
  gpu = name.starts_with(prefix_of(0)) ? 0 : 1;
  struct stat status {};
  require(name.starts_with(prefix_of(gpu)) && fstat(descriptor, &status) == 0);
  ordinal_of(gpu);
  bytes = static_cast<std::size_t>(status.st_size);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  require(mapped != MAP_FAILED && madvise(mapped, bytes, MADV_DONTFORK) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  data = static_cast<std::byte*>(mapped);
}

Backing::~Backing() { munmap(data, bytes); }

}  // namespace stand_in
