#include "daemon/core/segment.h"

#include <algorithm>
#include <iterator>
#include "proto/protocol_error.h"

namespace tensorbus::core {

using proto::Pieces;
using proto::ProtocolError;

Segment::Segment(SegmentId id, std::optional<PeerId> owner, SegmentFile file, Quota& quota,
                 LimitCharge charge, Outbox& outbox, Recorder& recorder)
    : id_(id),
      owner_(owner),
      file_(std::move(file)),
      outbox_(outbox),
      recorder_(recorder),
      quota_charge_(quota),
      limit_charge_(std::move(charge)) {}

Segment::~Segment() {
  recorder_.segment_gone(id_);
  for (const PeerId peer : informed_) outbox_.segment_gone(peer, id_);
}

std::uint64_t Segment::bytes_in(Pieces pieces) const {
  if (is_on_device()) return file_.bytes;
  const std::uint64_t total = Pieces::covering(0, file_.bytes).count;
  if (pieces.first >= total || pieces.count > total - pieces.first) {
    throw ProtocolError("pieces lie outside their segment");
  }
  return std::min(pieces.bytes(), file_.bytes - pieces.offset());
}

bool Segment::try_reserve(Pieces pieces) {
  if (is_on_device()) return is_borrowed() || quota_charge_.try_grow(file_.bytes - quota_charge_.bytes());
  std::uint64_t missing = bytes_in(pieces);
  const auto end = storages_in_piece_.lower_bound(pieces.end());
  for (auto piece = storages_in_piece_.lower_bound(pieces.first); piece != end; ++piece) {
    missing -= bytes_in({piece->first, 1});
  }
  if (!quota_charge_.try_grow(missing)) return false;
  for (std::uint64_t piece = pieces.first; piece < pieces.end(); ++piece) {
    storages_in_piece_.emplace_hint(end, piece, 0);
  }
  return true;
}

void Segment::surrender(Pieces pieces) {
  std::ignore = bytes_in(pieces);
  for (std::uint64_t piece = pieces.first; piece < pieces.end(); ++piece) {
    const auto found = storages_in_piece_.find(piece);
    if (found == storages_in_piece_.end() || found->second != 0) {
      throw ProtocolError("a surrendered piece is not reserved, or still has a storage");
    }
    storages_in_piece_.erase(found);
    quota_charge_.shrink(bytes_in({piece, 1}));
  }
  for (const PeerId pinner : pinners_) outbox_.punched(pinner, id_, pieces);
}

void Segment::attach(base::SharedFd descriptor) {
  if (!is_on_device() || file_.state != proto::SegmentState::staged || quota_charge_.bytes() != file_.bytes) {
    throw ProtocolError("a descriptor is attached to a segment that is not reserved for one");
  }
  file_.descriptor = std::move(descriptor);
  become(proto::SegmentState::writable);
}

void Segment::become(proto::SegmentState state) {
  const proto::SegmentState before = std::exchange(file_.state, state);
  try {
    recorder_.segment_ready(*this);
  } catch (const Error&) {
    file_.state = before;
    throw;
  }
}

void Segment::return_to(PeerId lender) {
  owner_ = lender;
  recorder_.segment_ready(*this);
}

void Segment::occupy(const proto::StorageSpec& storage) {
  if (file_.state == proto::SegmentState::staged)
    throw ProtocolError("a storage lies in an unsealed segment");
  if (storage.device != file_.device) throw ProtocolError("a storage lies in a segment of another device");
  if (!is_on_device() && !inherited_) {
    occupy_pieces(storage);
  } else if (storage.offset + storage.bytes > file_.bytes) {
    throw ProtocolError("a storage lies outside its segment");
  }
  occupied_bytes_ += storage.bytes;
}

void Segment::occupy_pieces(const proto::StorageSpec& storage) {
  // This also bounds the work below, which overlapping storages could multiply.
  if (storage.bytes > unregistered_bytes()) throw ProtocolError("storages take more than was reserved");
  const Pieces pieces = Pieces::covering(storage.offset, storage.bytes);
  const auto begin = storages_in_piece_.lower_bound(pieces.first);
  const auto end = storages_in_piece_.lower_bound(pieces.end());
  if (storage.offset + storage.bytes > file_.bytes ||
      static_cast<std::uint64_t>(std::distance(begin, end)) != pieces.count) {
    throw ProtocolError("a storage lies outside the reserved part of its segment");
  }
  for (auto piece = begin; piece != end; ++piece) ++piece->second;
}

void Segment::vacate(const proto::StorageSpec& storage) {
  occupied_bytes_ -= storage.bytes;
  if (!is_on_device() && !inherited_) vacate_pieces(storage);
  if (!owner_) return;
  if (is_borrowed()) return outbox_.returned(*owner_, storage.id);
  outbox_.freed(*owner_, storage);
}

void Segment::vacate_pieces(const proto::StorageSpec& storage) {
  const Pieces pieces = Pieces::covering(storage.offset, storage.bytes);
  auto piece = storages_in_piece_.find(pieces.first);
  for (std::uint64_t left = pieces.count; left > 0; --left, ++piece) --piece->second;
  if (!owner_) reclaim_empty(pieces);
}

void Segment::disown() {
  owner_.reset();
  if (is_borrowed()) {
    for (const PeerId peer : informed_) outbox_.owner_gone(peer, id_);
  }
  reclaim_empty(Pieces::covering(0, file_.bytes));
}

void Segment::reclaim_empty(Pieces pieces) {
  if (is_sealed()) return;  // The kernel frees a sealed file whole or not at all.
  auto next = storages_in_piece_.lower_bound(pieces.first);
  const auto end = storages_in_piece_.lower_bound(pieces.end());
  while (next != end) {
    Pieces run{next->first, 0};
    for (; next != end && next->first == run.end() && next->second == 0; ++run.count) {
      next = storages_in_piece_.erase(next);
    }
    if (run.count == 0) {
      ++next;
      continue;
    }
    outbox_.punch(file_.descriptor, run.offset(), run.bytes());
    for (const PeerId pinner : pinners_) outbox_.punched(pinner, id_, run);
    quota_charge_.shrink(bytes_in(run));
  }
}

void Segment::share_with(PeerId peer) {
  if (!informed_.insert(peer).second) return;
  note_user(peer);
  outbox_.share_segment(peer, id_, file_);
  if (is_borrowed() && !owner_) outbox_.owner_gone(peer, id_);
}

void Segment::note_user(PeerId peer) {
  if (users_.insert(peer).second) recorder_.segment_used(id_, peer);
}

void Segment::forget(PeerId peer) {
  unshare(peer);
  users_.erase(peer);
}

void Segment::unshare(PeerId peer) {
  informed_.erase(peer);
  pinners_.erase(peer);
}

std::uint64_t Segment::unregistered_bytes() const {
  return quota_charge_.bytes() - std::min(quota_charge_.bytes(), occupied_bytes_);
}

}  // namespace tensorbus::core
