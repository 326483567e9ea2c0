#include "daemon/core/segment.h"

#include <algorithm>
#include <iterator>

#include "proto/errors.h"

namespace tensorbus::core {

using proto::Pieces;
using proto::ProtocolError;

Segment::Segment(SegmentId id, PeerId owner, File file, Quota& quota, Outbox& outbox)
    : id_(id), owner_(owner), file_(std::move(file)), outbox_(outbox), charge_(quota), informed_{owner} {}

Segment::~Segment() {
  for (const PeerId peer : informed_) outbox_.segment_gone(peer, id_);
}

std::uint64_t Segment::bytes_in(Pieces pieces) const {
  const std::uint64_t total = Pieces::covering(0, file_.bytes).count;
  if (pieces.first >= total || pieces.count > total - pieces.first) {
    throw ProtocolError("pieces lie outside their segment");
  }
  return std::min(pieces.bytes(), file_.bytes - pieces.offset());
}

bool Segment::try_reserve(Pieces pieces) {
  std::uint64_t missing = bytes_in(pieces);
  const auto end = storages_in_piece_.lower_bound(pieces.end());
  for (auto piece = storages_in_piece_.lower_bound(pieces.first); piece != end; ++piece) {
    missing -= bytes_in({piece->first, 1});
  }
  if (!charge_.try_grow(missing)) return false;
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
    charge_.shrink(bytes_in({piece, 1}));
  }
}

void Segment::occupy(const proto::StorageSpec& storage) {
  if (file_.state == proto::SegmentState::staged)
    throw ProtocolError("a storage lies in an unsealed segment");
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
  occupied_bytes_ += storage.bytes;
}

void Segment::vacate(const proto::StorageSpec& storage) {
  const Pieces pieces = Pieces::covering(storage.offset, storage.bytes);
  auto piece = storages_in_piece_.find(pieces.first);
  for (std::uint64_t left = pieces.count; left > 0; --left, ++piece) --piece->second;
  occupied_bytes_ -= storage.bytes;
  if (owner_) {
    outbox_.freed(*owner_, storage);
  } else {
    reclaim_empty(pieces);
  }
}

void Segment::disown() {
  owner_.reset();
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
    charge_.shrink(bytes_in(run));
  }
}

void Segment::share_with(PeerId peer) {
  if (informed_.insert(peer).second) outbox_.share_segment(peer, id_, is_sealed(), file_.descriptor);
}

std::uint64_t Segment::unregistered_bytes() const {
  return charge_.bytes() - std::min(charge_.bytes(), occupied_bytes_);
}

}  // namespace tensorbus::core
