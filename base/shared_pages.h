#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <utility>

#include "base/errors.h"
#include "base/fd.h"

namespace tensorbus::base {

// A shared mapping of a small file, which a forked child does not get.
class SharedPages {
 public:
  // `protection` is as for mmap. Throws Error.
  SharedPages(const Fd& file, std::size_t bytes, int protection)
      : data_(mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), 0)), bytes_(bytes) {
    if (data_ == MAP_FAILED) throw system_failure("map shared memory");
    madvise(data_, bytes_, MADV_DONTFORK);
  }
  SharedPages(SharedPages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  SharedPages& operator=(SharedPages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~SharedPages() {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  template <typename Content>
  [[nodiscard]] Content& as() const {
    return *static_cast<Content*>(data_);
  }

  // The child may have other memory at these addresses, so it must not unmap them.
  void after_fork_in_child() { data_ = nullptr; }

 private:
  void* data_;
  std::size_t bytes_;
};

}  // namespace tensorbus::base
