#pragma once

#include <atomic>
#include <memory>

#include <tensorbus/private_pages.h>

namespace tensorbus::python {

// The private pages of one readonly storage as one receiving call brought it. Its views there share this
// object, and so see each other's writes, and no other call's. Nothing is mapped until a framework that may
// write asks for it, and the writes go with the last of that framework's views.
class PageSet {
 public:
  // Never the same for two objects.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }

  // Needs the GIL.
  std::shared_ptr<const PrivatePages> map(const Storage& storage) {
    std::shared_ptr<const PrivatePages> pages = pages_.lock();
    if (!pages) pages_ = pages = std::make_shared<const PrivatePages>(storage);
    return pages;
  }

 private:
  static std::uint64_t next_serial() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
  }

  std::uint64_t serial_ = next_serial();
  std::weak_ptr<const PrivatePages> pages_;
};

}  // namespace tensorbus::python
