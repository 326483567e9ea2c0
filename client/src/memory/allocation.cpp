#include "client/src/memory/allocation.h"

#include <cstring>

#include "base/text.h"
#include "client/src/memory/new_segment.h"

namespace tensorbus::detail {
namespace {

using proto::Pieces;
using proto::SegmentState;

Arena::Claim claim_and_reserve(Connection& connection, Lock& lock, std::uint64_t bytes) {
  Arena& arena = connection.arena(lock);
  if (const std::optional<Arena::Claim> claim = arena.claim(bytes)) {
    try {
      reserve_pieces(connection, lock, claim->block.segment, claim->fresh);
    } catch (const Error& failure) {
      if (arena.has(claim->block.segment)) arena.abandon(*claim);
      connection.note_chore();
      if (failure.code() != ErrorCode::out_of_memory || claim->fresh.bytes() >= bytes) throw;
      throw base::error(ErrorCode::out_of_memory,
                        "{} This process's idle memory has the rest of the {} asked for.", failure.what(),
                        base::describe_bytes(bytes));
    }
    return *claim;
  }
  const std::uint64_t segment_bytes = arena.next_segment_bytes(bytes);
  NewSegment segment(connection, lock);
  segment.create(segment_bytes, SegmentState::writable, Pieces::covering(0, bytes));
  segment.keep(std::make_shared<Mapping>(segment.file(), SegmentState::writable));
  return arena.add_segment(segment.id(), segment_bytes, bytes);
}

struct Placement {
  Arena::Block block;
  std::uint64_t used_bytes;  // So many at its start have been used before. The rest are zeros.
};

Placement grow(Connection& connection, Lock& lock, std::uint64_t bytes) {
  Arena& arena = connection.arena(lock);
  const Arena::Claim claim = claim_and_reserve(connection, lock, bytes);
  const std::shared_ptr<const Mapping> mapping = connection.ledger(lock).mapping(claim.block.segment);
  try {
    // A process that shares a few small tensors should not pay for a huge page.
    if (arena.has_reserved_pieces() || bytes >= proto::piece_bytes) {
      const Unlocked unlocked(lock);
      mapping->populate(claim.fresh);
    }
  } catch (const Error&) {
    if (arena.has(claim.block.segment)) arena.settle(claim);
    connection.free_block(claim.block);
    throw;
  }
  if (!arena.has(claim.block.segment)) {
    std::ignore = mapping->punch(claim.fresh);
    throw Crash();
  }
  arena.settle(claim);
  return {claim.block, std::min(bytes, claim.fresh.offset() - claim.block.offset)};
}

Placement place(Connection& connection, Lock& lock, std::uint64_t bytes) {
  Arena& arena = connection.arena(lock);
  if (const auto block = arena.take(bytes)) return {*block, bytes};
  connection.read_events();
  if (const auto block = arena.take(bytes)) return {*block, bytes};
  try {
    return grow(connection, lock, bytes);
  } catch (const Error& failure) {
    // Bytes may have come back while the broker looked for quota.
    const auto block = failure.code() == ErrorCode::out_of_memory ? arena.take(bytes) : std::nullopt;
    if (!block) throw;
    return {*block, bytes};
  }
}

}  // namespace

SharedStorage allocate(Connection& connection, StorageKind kind, std::uint64_t bytes, Fill fill) {
  Lock lock = connection.lock_for_call();
  proto::StorageSpec spec{connection.ledger(lock).mint_id(), kind, bytes};
  std::uint64_t used_bytes = 0;
  if (spec.real_bytes() > 0) {
    const Placement placement = despite_crashes([&] { return place(connection, lock, bytes); });
    spec.segment = placement.block.segment;
    spec.offset = placement.block.offset;
    used_bytes = placement.used_bytes;
    connection.throw_if_lost();
  }
  SharedStorage storage = connection.ledger(lock).obtain(spec, connection);
  lock.unlock();
  storage->prepare();
  if (fill == Fill::zeros && used_bytes > 0) std::memset(storage->data, 0, used_bytes);
  return storage;
}

}  // namespace tensorbus::detail
