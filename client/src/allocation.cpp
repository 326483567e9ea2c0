#include "client/src/allocation.h"

#include <cstring>

#include "client/src/connection.h"
#include "proto/bundle.h"
#include "proto/text.h"

namespace tensorbus::detail {
namespace {

using proto::Pieces;
using proto::SegmentState;

// Releases a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

void reserve(Connection& connection, Lock& lock, proto::SegmentId segment, Pieces pieces) {
  wire::Request request;
  request.mutable_reserve()->set_segment(segment);
  request.mutable_reserve()->set_first(pieces.first);
  request.mutable_reserve()->set_count(pieces.count);
  connection.call(lock, request);
}

// A segment that the broker has been told of. Unless it is kept, it is given up again.
// The lock must be held when this is made and when it is destroyed.
class NewSegment {
 public:
  NewSegment(Connection& connection, Lock& lock) : connection_(connection), lock_(lock) {
    connection_.unshared_files(lock_).insert(file_.get());
  }
  NewSegment(const NewSegment&) = delete;
  NewSegment& operator=(const NewSegment&) = delete;

  ~NewSegment() {
    connection_.unshared_files(lock_).erase(file_.get());
    if (id_ == proto::no_segment || kept_) return;
    wire::Request request;
    request.set_disown(id_);
    connection_.notify(request);
  }

  void create(std::uint64_t bytes, SegmentState state, Pieces reserved) {
    if (bytes > proto::max_segment_bytes) {
      throw proto::error(ErrorCode::out_of_memory, "cannot allocate {}: no quota can be above {}",
                         proto::describe_bytes(bytes), proto::describe_bytes(proto::max_quota_bytes));
    }
    *file_ = proto::create_segment_file(bytes, state);
    wire::Request request;
    request.mutable_add_segment()->set_staged(state == SegmentState::staged);
    id_ = connection_.call(lock_, request, {}, file_).number();
    reserve(connection_, lock_, id_, reserved);
  }

  void keep(std::shared_ptr<const Mapping> mapping) {
    connection_.ledger(lock_).add_segment(id_, std::move(mapping));
    kept_ = true;
  }

  [[nodiscard]] proto::SegmentId id() const { return id_; }
  [[nodiscard]] const proto::Fd& file() const { return *file_; }

 private:
  Connection& connection_;
  Lock& lock_;
  std::shared_ptr<proto::Fd> file_ = std::make_shared<proto::Fd>();
  proto::SegmentId id_ = proto::no_segment;
  bool kept_ = false;
};

Arena::Claim claim_and_reserve(Connection& connection, Lock& lock, std::uint64_t bytes) {
  Arena& arena = connection.arena(lock);
  if (const std::optional<Arena::Claim> claim = arena.claim(bytes)) {
    try {
      reserve(connection, lock, claim->block.segment, claim->fresh);
    } catch (const Error& failure) {
      arena.abandon(*claim);
      connection.note_chore();
      if (failure.code() != ErrorCode::out_of_memory || claim->fresh.bytes() >= bytes) throw;
      throw proto::error(ErrorCode::out_of_memory,
                         "{} This process's idle memory has the rest of the {} asked for.", failure.what(),
                         proto::describe_bytes(bytes));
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
    arena.settle(claim);
    connection.free_block(claim.block);
    throw;
  }
  arena.settle(claim);
  return {claim.block, std::min(bytes, claim.fresh.offset() - claim.block.offset)};
}

Placement place(Connection& connection, Lock& lock, std::uint64_t bytes) {
  Arena& arena = connection.arena(lock);
  if (const auto block = arena.take(bytes)) return {*block, bytes};
  connection.catch_up();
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

// Each piece is filled right after the kernel has cleared it, while it is in the cache.
void fill_staged(const Mapping& mapping, std::span<const proto::StorageSpec> specs,
                 std::span<const std::span<const std::byte>> sources,
                 const std::function<void(std::uint64_t)>& on_copied) {
  std::uint64_t populated = 0;
  for (std::size_t index = 0; index < specs.size(); ++index) {
    std::uint64_t offset = specs[index].offset;
    for (std::span<const std::byte> rest = sources[index]; !rest.empty();) {
      for (; populated * proto::piece_bytes <= offset; ++populated) mapping.populate({populated, 1});
      const std::uint64_t run = std::min<std::uint64_t>(rest.size(), populated * proto::piece_bytes - offset);
      std::memcpy(mapping.data() + offset, rest.data(), run);
      on_copied(run);
      rest = rest.subspan(run);
      offset += run;
    }
  }
}

}  // namespace

SharedStorage allocate(Connection& connection, StorageKind kind, std::uint64_t bytes, Fill fill) {
  Lock lock = connection.lock_for_call();
  proto::StorageSpec spec{connection.ledger(lock).mint_id(), kind, bytes};
  std::uint64_t used_bytes = 0;
  if (spec.real_bytes() > 0) {
    const Placement placement = place(connection, lock, bytes);
    spec.segment = placement.block.segment;
    spec.offset = placement.block.offset;
    used_bytes = placement.used_bytes;
    connection.throw_if_lost();
  }
  SharedStorage storage = connection.ledger(lock).obtain(spec, connection);
  lock.unlock();
  if (fill == Fill::zeros && used_bytes > 0) std::memset(storage->data, 0, used_bytes);
  return storage;
}

std::vector<SharedStorage> copy_sealed(Connection& connection,
                                       std::span<const std::span<const std::byte>> sources,
                                       const std::function<void(std::uint64_t)>& on_copied) {
  std::vector<SharedStorage> storages;
  storages.reserve(sources.size());
  Lock lock = connection.lock_for_call();
  Ledger& ledger = connection.ledger(lock);

  std::vector<proto::StorageSpec> specs;
  std::uint64_t end = 0;
  for (const std::span<const std::byte> source : sources) {
    const std::uint64_t offset = proto::round_up(end, alignment_for(source.size()));
    specs.push_back({ledger.mint_id(), StorageKind::cpu, source.size(), proto::no_segment, offset});
    end = offset + source.size();
  }
  NewSegment segment(connection, lock);
  segment.create(proto::round_up(end, page_bytes()), SegmentState::staged, Pieces::covering(0, end));

  wire::Request request;
  request.mutable_seal()->set_segment(segment.id());
  auto staging = std::make_unique<Mapping>(segment.file(), SegmentState::staged);
  {
    const Unlocked unlocked(lock);
    fill_staged(*staging, specs, sources, on_copied);
    staging.reset();
    proto::seal_segment_file(segment.file());
    for (proto::StorageSpec& spec : specs) {
      spec.segment = segment.id();
      proto::append_storage(*request.mutable_seal()->mutable_storages(), spec);
    }
  }
  auto sealed = std::make_shared<Mapping>(segment.file(), SegmentState::sealed);
  connection.call(lock, request);
  segment.keep(std::move(sealed));
  for (const proto::StorageSpec& spec : specs)
    storages.emplace_back(ledger.obtain(spec, connection))->holds = 1;
  return storages;
}

}  // namespace tensorbus::detail
