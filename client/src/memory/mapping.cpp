#include "client/src/memory/mapping.h"

#include <sys/mman.h>

#include <algorithm>
#include <tuple>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/text.h"

namespace tensorbus::detail {
namespace {

using proto::piece_bytes;

// MADV_COLLAPSE, from Linux 6.1. It gives huge pages whatever the system's settings are.
constexpr int advice_collapse = 25;
// MADV_POPULATE_WRITE, from Linux 5.14.
constexpr int advice_populate_write = 23;

std::byte* map_file(const base::Fd& file, std::uint64_t bytes, proto::SegmentState state) {
  std::byte* data = reserve_addresses(proto::round_up(bytes, base::page_bytes()));
  // Older kernels refuse a shared mapping of a sealed file. A private one shares the pages just as well.
  const bool sealed = state == proto::SegmentState::sealed;
  const int protection = sealed ? PROT_READ : PROT_READ | PROT_WRITE;
  const int sharing = sealed ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  // After mlockall(), an mmap() that gave access would fill every hole, as a core dump would. A writable
  // mapping in a child would make the seal fail.
  if (mmap(data, bytes, PROT_NONE, sharing | MAP_FIXED, file.get(), 0) == MAP_FAILED ||
      mprotect(data, bytes, protection) != 0 ||
      (state == proto::SegmentState::staged && madvise(data, bytes, MADV_DONTFORK) != 0) ||
      madvise(data, bytes, MADV_DONTDUMP) != 0) {
    const int reason = errno;
    munmap(data, bytes);
    throw base::system_failure("map shared memory", reason);
  }
  return data;
}

}  // namespace

std::uint64_t alignment_for(std::uint64_t bytes) {
  return bytes >= base::page_bytes() ? base::page_bytes() : proto::storage_alignment;
}

std::byte* reserve_addresses(std::uint64_t bytes) {
  void* found =
      mmap(nullptr, bytes + piece_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (found == MAP_FAILED) {
    const int reason = errno;
    throw base::system_failure(
        fmt::format("find {} of addresses for shared memory (see `ulimit -v`)", base::describe_bytes(bytes)),
        reason);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(found);
  const std::uint64_t head = proto::round_up(address, piece_bytes) - address;
  std::byte* aligned = static_cast<std::byte*>(found) + head;
  if (head > 0) munmap(found, head);
  munmap(aligned + bytes, piece_bytes - head);
  return aligned;
}

bool has_addresses_for(std::uint64_t bytes) {
  void* found = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return found != MAP_FAILED && munmap(found, bytes) == 0;
}

Mapping::Mapping(const base::Fd& file, proto::SegmentState state)
    : bytes_(proto::check_segment_file(file, state)),
      readonly_(state == proto::SegmentState::sealed),
      data_(map_file(file, bytes_, state)) {
  try {
    // Now, because the descriptor is about to be closed.
    if (readonly_)
      overlays_ = std::make_unique<Overlays>(std::span(data_, proto::round_up(bytes_, base::page_bytes())),
                                             map_file(file, bytes_, state));
  } catch (const Error&) {
    munmap(data_, bytes_);
    throw;
  }
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void Mapping::leave_file() const {
  std::ignore = mmap(data_, bytes_, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

void Mapping::populate(proto::Pieces pieces) const {
  for (std::uint64_t piece = pieces.first; piece < pieces.end(); ++piece) {
    std::byte* start = data_ + piece * piece_bytes;
    const std::uint64_t bytes = std::min(piece_bytes, bytes_ - piece * piece_bytes);
    // A collapse needs one page to start from.
    if (bytes == piece_bytes && madvise(start, base::page_bytes(), advice_populate_write) == 0 &&
        madvise(start, bytes, advice_collapse) == 0) {
      continue;
    }
    // Kernels before 5.14 do not know this advice. There, pages come as they are touched.
    if (madvise(start, bytes, advice_populate_write) != 0 && errno != EINVAL) {
      throw base::system_failure("allocate shared memory", ENOMEM);
    }
  }
}

bool Mapping::punch(std::uint64_t offset, std::uint64_t bytes) const {
  if (madvise(data_ + offset, bytes, MADV_REMOVE) == 0) return true;
  // The program has called mlockall(). The pages that are in use get their lock back.
  if (errno != EINVAL || munlock(data_, bytes_) != 0) return false;
  const bool is_punched = madvise(data_ + offset, bytes, MADV_REMOVE) == 0;
  mlock2(data_, bytes_, MLOCK_ONFAULT);
  return is_punched;
}

}  // namespace tensorbus::detail
