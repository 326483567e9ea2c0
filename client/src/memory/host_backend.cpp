#include "client/src/memory/host_backend.h"

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "client/src/memory/bulk_copy.h"
#include "client/src/memory/shared_work.h"

namespace tensorbus::detail {
namespace {

// A segment's size counts against `ulimit -f` and `ulimit -v`, though it is sparse. Most of the addresses
// that are left must stay the program's.
std::uint64_t within_limits(std::uint64_t bytes) {
  while (bytes > proto::piece_bytes && (bytes > base::file_size_limit() || !has_addresses_for(4 * bytes)))
    bytes /= 2;
  return bytes;
}

// A mapping takes one piece more than its size, to be aligned.
void make_room_to_map(Memory& memory, std::uint64_t bytes) REQUIRES(connection_lock) {
  if (!has_addresses_for(bytes + proto::piece_bytes)) memory.make_addresses_free();
}

}  // namespace

// Before the last try, the wait for the broker's refusal has brought all that has been freed.
void HostBackend::collect_freed(bool is_last_try) {
  if (!is_last_try) memory_.link.read_events();
}

Arena::Claim HostBackend::claim_and_reserve(std::uint64_t bytes) {
  Arena& arena = memory_.arena;
  if (const std::optional<Arena::Claim> claim = arena.claim(bytes)) {
    const auto give_up = [&memory = memory_, asked = *claim](const wire::Reply& late)
                             REQUIRES(connection_lock) {
                               late.has_failure() ? memory.arena.abandon(asked) : memory.arena.settle(asked);
                               if (!late.has_failure()) memory.free_block(asked.block);
                               memory.link.note_chore();
                             };
    try {
      reserve_pieces(memory_.link, claim->block.segment, claim->fresh, give_up);
    } catch (const Error& failure) {
      if (failure.code() == ErrorCode::interrupted) throw;
      arena.abandon(*claim);
      memory_.link.note_chore();
      if (failure.code() != ErrorCode::out_of_memory || claim->fresh.bytes() >= bytes) throw;
      throw base::error(ErrorCode::out_of_memory,
                        "{} This process's idle memory has the rest of the {} asked for.", failure.what(),
                        base::describe_bytes(bytes));
    }
    return *claim;
  }
  const std::uint64_t least_bytes = proto::round_up(bytes, proto::piece_bytes);
  make_room_to_map(memory_, least_bytes);
  const std::uint64_t segment_bytes = std::max(least_bytes, within_limits(arena.roomy_segment_bytes()));
  NewSegment segment(memory_);
  segment.create(segment_bytes, proto::SegmentState::writable, proto::Pieces::covering(0, bytes));
  segment.keep(std::make_shared<Mapping>(segment.file(), proto::SegmentState::writable));
  return arena.add_segment(segment.id(), segment_bytes, bytes);
}

Placement HostBackend::grow(std::uint64_t bytes) {
  Arena& arena = memory_.arena;
  const Arena::Claim claim = claim_and_reserve(bytes);
  const SharedMapping mapping = memory_.segments.mapping(claim.block.segment);
  try {
    // A process that shares a few small tensors should not pay for a huge page.
    if (arena.has_reserved_pieces() || bytes >= proto::piece_bytes) {
      const Unlocked unlocked(memory_.link.mutex());
      mapping->populate(claim.fresh);
    }
  } catch (const Error&) {
    arena.settle(claim);
    memory_.free_block(claim.block);
    memory_.link.note_chore();
    throw;
  }
  arena.settle(claim);
  return {claim.block, std::min(bytes, claim.fresh.offset() - claim.block.offset)};
}

void HostBackend::clear(StorageState& storage, std::uint64_t bytes) { std::memset(storage.data, 0, bytes); }

void HostBackend::copy(const SharedStorage& storage, const Source& source, const OnCopied& on_copied) {
  bulk_copy(storage->data, source.bytes);
  on_copied(source.bytes.size());
}

// The mapping is made under the lock, so that no fork comes before it is marked to stay out of children.
void HostBackend::stage(NewSegment& segment, std::uint64_t bytes) {
  make_room_to_map(memory_, bytes);
  segment.create(proto::round_up(bytes, base::page_bytes()), proto::SegmentState::staged,
                 proto::Pieces::covering(0, bytes));
  staged_ = std::make_shared<Mapping>(segment.file(), proto::SegmentState::staged);
}

// Each piece is filled right after the kernel has cleared it, while it is in the cache.
SegmentMemory HostBackend::fill_and_seal(const NewSegment& segment, std::span<const proto::StorageSpec> specs,
                                         std::span<const Source> sources, const OnCopied& on_copied) {
  const auto fill_piece = [&](std::size_t piece) {
    staged_->populate({piece, 1});
    const std::uint64_t begin = piece * proto::piece_bytes;
    const std::uint64_t end = begin + proto::piece_bytes;
    const auto ends_before = [&](const proto::StorageSpec& spec) {
      return spec.offset + spec.bytes <= begin;
    };
    auto index = static_cast<std::size_t>(std::ranges::partition_point(specs, ends_before) - specs.begin());
    for (; index < specs.size() && specs[index].offset < end; ++index) {
      const proto::StorageSpec& spec = specs[index];
      const std::uint64_t from = std::max(begin, spec.offset);
      std::memcpy(staged_->data() + from, sources[index].bytes.data() + (from - spec.offset),
                  std::min(end, spec.offset + spec.bytes) - from);
    }
  };
  std::uint64_t total = 0;
  for (const proto::StorageSpec& spec : specs) total += spec.bytes;
  std::uint64_t reported = 0;
  const std::uint64_t pieces = proto::Pieces::covering(0, staged_->bytes()).count;
  const auto report = [&](std::size_t done) {
    const std::uint64_t copied = std::min(total, done * proto::piece_bytes);
    if (copied > reported) on_copied(copied - std::exchange(reported, copied));
  };
  share_work(pieces, fill_piece, report);
  report(pieces);
  return seal(segment);
}

void HostBackend::unstage() {
  if (staged_.use_count() > 1) staged_->leave_file();
  staged_.reset();
}

SharedMapping HostBackend::seal(const NewSegment& segment) {
  unstage();
  proto::seal_segment_file(segment.file());
  return std::make_shared<Mapping>(segment.file(), proto::SegmentState::sealed);
}

}  // namespace tensorbus::detail
