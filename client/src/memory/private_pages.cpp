#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include <tensorbus/private_pages.h>

#include "base/errors.h"
#include "base/system_limits.h"
#include "client/src/memory/mapping.h"
#include "client/src/value/storage_state.h"

namespace tensorbus {
namespace {

// In /proc/self/pagemap, a page that a write has copied is in memory or in swap, and is no longer the file's.
bool may_be_a_copy(std::uint64_t entry) {
  constexpr std::uint64_t present_or_swapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t of_a_file = std::uint64_t{1} << 61;
  return (entry & present_or_swapped) != 0 && (entry & of_a_file) == 0;
}

// Compares only the pages that the kernel has copied, or all of them where it does not tell. A copied page
// need not differ: the write may have been to another storage in that page, or of the same values.
bool differs_from(const std::byte* own, const std::byte* stored, std::uint64_t bytes) {
  const std::uint64_t page = base::page_bytes();
  const auto begin = reinterpret_cast<std::uintptr_t>(own);
  const std::uintptr_t end = begin + bytes;
  const auto differs_between = [&](std::uintptr_t from, std::uintptr_t to) {
    const std::uint64_t skipped = std::max(from, begin) - begin;
    return std::memcmp(own + skipped, stored + skipped, std::min(to, end) - begin - skipped) != 0;
  };
  // Asking takes longer than comparing a few pages.
  if (bytes <= 4 * page) return differs_between(begin, end);

  const base::Fd pagemap(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  std::array<std::uint64_t, 2048> entries;
  for (std::uintptr_t next = proto::round_down(begin, page); next < end;) {
    const std::size_t count = std::min<std::size_t>(entries.size(), (end - next + page - 1) / page);
    const std::size_t size = count * sizeof entries[0];
    const auto position = static_cast<off_t>(next / page * sizeof entries[0]);
    if (pread(pagemap.get(), entries.data(), size, position) != static_cast<ssize_t>(size))
      return differs_between(next, end);
    for (std::size_t index = 0; index < count; ++index, next += page) {
      if (may_be_a_copy(entries[index]) && differs_between(next, next + page)) return true;
    }
  }
  return false;
}

}  // namespace

bool PrivatePages::can_map(const Storage& storage) {
  const detail::StorageState& state = *detail::Access::state(storage);
  return state.readonly && state.spec.kind == StorageKind::cpu && state.home;
}

PrivatePages::PrivatePages(Storage storage) : storage_(std::move(storage)) {
  if (!can_map(storage_)) throw base::invalid("only a readonly cpu storage of a bus has private pages");
  const detail::StorageState& state = *detail::Access::state(storage_);
  data_ = static_cast<const detail::Mapping*>(state.memory.get())
              ->overlays()
              .take(state.spec.offset, state.spec.bytes);
}

PrivatePages::~PrivatePages() = default;

bool PrivatePages::is_written(std::uint64_t offset, std::uint64_t bytes) const {
  const std::uint64_t size = storage_.size_bytes();
  if (offset > size || bytes > size - offset)
    throw base::invalid("{} bytes from byte {} on are not in a storage of {}", bytes, offset, size);
  return differs_from(data() + offset, detail::Access::state(storage_)->data + offset, bytes);
}

}  // namespace tensorbus
