#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <memory>

#include "base/fd.h"
#include "base/system_limits.h"

namespace tensorbus::detail {

// While a process has this mapping, the broker keeps its holds, even if it closes all its descriptors.
using Mark = std::shared_ptr<void>;

// The file to send to the broker, and its mapping. Both are null if it cannot be made.
inline std::pair<base::SharedFd, Mark> make_mark() {
  auto file = std::make_shared<base::Fd>(memfd_create("mark", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!*file || fcntl(file->get(), F_ADD_SEALS, F_SEAL_GROW) != 0) return {};
  // The file stays empty, since the page is never touched.
  void* const page = mmap(nullptr, base::page_bytes(), PROT_NONE, MAP_SHARED, file->get(), 0);
  if (page == MAP_FAILED) return {};
  return {std::move(file), Mark(page, [](void* start) { munmap(start, base::page_bytes()); })};
}

}  // namespace tensorbus::detail
