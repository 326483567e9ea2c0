#include "client/src/memory/overlays.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>

#include "base/errors.h"
#include "base/fork_hooks.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "client/src/memory/mapping.h"

namespace tensorbus::detail {
namespace {

// It guards all Overlays.
std::mutex& overlays_mutex() { return base::mutex_of(base::ForkStage::overlays); }

// A new readonly, private mapping of what these pages map. The segment's descriptor was closed long ago, and
// MREMAP_DONTUNMAP needs none. Null where the kernel does not have that for files, as before Linux 5.13.
std::byte* map_again(std::span<std::byte> pages) {
  constexpr int remap_dontunmap = 4;
  static std::atomic<bool> is_unsupported = false;
  if (is_unsupported) return nullptr;
  std::byte* const place = reserve_addresses(pages.size());
  if (mremap(pages.data(), pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED | remap_dontunmap,
             place) != MAP_FAILED) {
    return place;
  }
  // The kernel may have unmapped `place` before it failed, and another thread may have mapped something there
  // since. So those addresses are left alone.
  if (errno == ENOMEM) throw base::system_failure("map shared memory");
  is_unsupported = true;
  return nullptr;
}

void make_writable(std::byte* start, std::uint64_t bytes) {
  // After mlockall(), the kernel would copy every page at once.
  munlock(start, bytes);
  if (mprotect(start, bytes, PROT_READ | PROT_WRITE) != 0) throw base::system_failure("map shared memory");
}

void undo_writes(std::byte* overlay, const std::byte* sealed, std::uint64_t offset, std::uint64_t bytes) {
  const auto restore = [&](std::uint64_t from, std::uint64_t to) {
    if (std::memcmp(overlay + from, sealed + from, to - from) != 0)
      std::memcpy(overlay + from, sealed + from, to - from);
  };
  // The first and the last page may have other storages in them. Locked pages cannot be dropped.
  const std::uint64_t end = offset + bytes;
  const std::uint64_t inner_begin = proto::round_up(offset, base::page_bytes());
  const std::uint64_t inner_end = proto::round_down(end, base::page_bytes());
  if (inner_begin >= inner_end || madvise(overlay + inner_begin, inner_end - inner_begin, MADV_DONTNEED) != 0)
    return restore(offset, end);
  restore(offset, inner_begin);
  restore(inner_end, end);
}

std::shared_ptr<std::byte> copy_to_heap(std::span<const std::byte> source) {
  constexpr std::align_val_t alignment{proto::storage_alignment};
  auto* const copy = static_cast<std::byte*>(operator new(source.size(), alignment, std::nothrow));
  if (copy == nullptr) throw base::system_failure(fmt::format("allocate {} bytes", source.size()), ENOMEM);
  std::memcpy(copy, source.data(), source.size());
  return {copy, [](std::byte* memory) { operator delete(memory, alignment); }};
}

}  // namespace

Overlays::~Overlays() {
  for (std::byte* start : starts_) {
    if (start != nullptr) munmap(start, sealed_.size());
  }
}

std::shared_ptr<std::byte> Overlays::take(std::uint64_t offset, std::uint64_t bytes) {
  const std::size_t overlay = claim(offset);
  if (overlay == most) return take_alone(offset, bytes);
  return {starts_.at(overlay) + offset,
          [=, this](std::byte* /*data*/) { give_back(overlay, offset, bytes); }};
}

std::size_t Overlays::claim(std::uint64_t offset) {
  const std::lock_guard held(overlays_mutex());
  Users& users = users_by_offset_[offset];
  const auto overlay = static_cast<std::size_t>(std::countr_one(users));
  if (overlay == most) return most;
  std::byte*& start = starts_.at(overlay);
  if (start == nullptr) start = map_again(sealed_);
  if (start == nullptr) return most;
  // Only from its first use, since strict overcommit charges for all of it.
  if (!is_writable_.at(overlay)) make_writable(start, sealed_.size());
  is_writable_.at(overlay) = true;
  users |= static_cast<Users>(1U << overlay);
  return overlay;
}

void Overlays::give_back(std::size_t overlay, std::uint64_t offset, std::uint64_t bytes) {
  undo_writes(starts_.at(overlay), sealed_.data(), offset, bytes);
  const std::lock_guard held(overlays_mutex());
  Users& users = users_by_offset_.at(offset);
  users &= static_cast<Users>(~(1U << overlay));
  if (users == 0) users_by_offset_.erase(offset);
}

// A mapping of just this storage, or a copy of a small one.
std::shared_ptr<std::byte> Overlays::take_alone(std::uint64_t offset, std::uint64_t bytes) const {
  constexpr std::uint64_t most_copied_bytes = 64 << 10;
  // Half of Linux's default limit. At the limit itself, the program could not even allocate.
  constexpr std::size_t most_mappings = 32'768;
  static std::atomic<std::size_t> mappings = 0;
  if (bytes <= most_copied_bytes) return copy_to_heap(sealed_.subspan(offset, bytes));
  if (mappings >= most_mappings) {
    throw base::error(
        ErrorCode::out_of_memory,
        "cannot map a readonly storage of {} once more: this process keeps {} such mappings, one "
        "for each time that it received one. Keep clones, or receive NumPy arrays.",
        base::describe_bytes(bytes), most_mappings);
  }
  const std::uint64_t first = proto::round_down(offset, base::page_bytes());
  const std::uint64_t size = proto::round_up(offset + bytes, base::page_bytes()) - first;
  std::byte* const start = map_again({sealed_.data() + first, size});
  if (start == nullptr) return copy_to_heap(sealed_.subspan(offset, bytes));
  ++mappings;
  std::shared_ptr<std::byte> taken(start + (offset - first), [=](std::byte* /*data*/) {
    munmap(start, size);
    --mappings;
  });
  make_writable(start, size);
  return taken;
}

}  // namespace tensorbus::detail
