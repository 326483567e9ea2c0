#include "daemon/core/segment.h"

#include <algorithm>
#include <iterator>
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {

using proto::Pieces;
using proto::ProtocolError;

Segment::Segment(SegmentId id, std::optional<PeerId> owner, SegmentFile file, Quota& quota,
                 LimitCharge charge, Outbox& outbox, Recorder& recorder)
    : id_(id),
      outbox_(outbox),
      recorder_(recorder),
      state_{owner, std::move(file), QuotaCharge(quota), std::move(charge)} {}

Segment::~Segment() {
  recorder_.segment_gone(id_);
  for (const PeerId peer : state_.informed) outbox_.segment_gone(peer, id_);
}

std::uint64_t Segment::bytes_in(Pieces pieces) const {
  if (is_on_device()) return state_.file.bytes;
  const std::uint64_t total = Pieces::covering(0, state_.file.bytes).count;
  if (pieces.first >= total || pieces.count > total - pieces.first) {
    throw ProtocolError("pieces lie outside their segment");
  }
  return std::min(pieces.bytes(), state_.file.bytes - pieces.offset());
}

bool Segment::try_reserve(Pieces pieces) {
  if (is_on_device())
    return is_borrowed() || state_.quota_charge.try_grow(state_.file.bytes - state_.quota_charge.bytes());
  std::uint64_t missing = bytes_in(pieces);
  const auto end = state_.storages_in_piece.lower_bound(pieces.end());
  for (auto piece = state_.storages_in_piece.lower_bound(pieces.first); piece != end; ++piece) {
    missing -= bytes_in({piece->first, 1});
  }
  if (!state_.quota_charge.try_grow(missing)) return false;
  for (std::uint64_t piece = pieces.first; piece < pieces.end(); ++piece) {
    state_.storages_in_piece.emplace_hint(end, piece, 0);
  }
  return true;
}

void Segment::surrender(Pieces pieces) {
  std::ignore = bytes_in(pieces);
  for (std::uint64_t piece = pieces.first; piece < pieces.end(); ++piece) {
    const auto found = state_.storages_in_piece.find(piece);
    if (found == state_.storages_in_piece.end() || found->second != 0) {
      throw ProtocolError("a surrendered piece is not reserved, or still has a storage");
    }
    state_.storages_in_piece.erase(found);
    state_.quota_charge.shrink(bytes_in({piece, 1}));
  }
  for (const PeerId pinner : state_.pinners) outbox_.punched(pinner, id_, pieces);
}

void Segment::attach(base::SharedFd descriptor) {
  if (!is_on_device() || state_.file.state != proto::SegmentState::staged ||
      state_.quota_charge.bytes() != state_.file.bytes) {
    throw ProtocolError("a descriptor is attached to a segment that is not reserved for one");
  }
  state_.file.descriptor = std::move(descriptor);
  become(proto::SegmentState::writable);
}

void Segment::become(proto::SegmentState state) {
  const proto::SegmentState before = std::exchange(state_.file.state, state);
  try {
    recorder_.segment_ready(*this);
  } catch (const Error&) {
    state_.file.state = before;
    throw;
  }
}

void Segment::return_to(PeerId lender) {
  state_.owner = lender;
  recorder_.segment_ready(*this);
}

void Segment::occupy(const proto::StorageSpec& storage) {
  if (state_.file.state == proto::SegmentState::staged)
    throw ProtocolError("a storage lies in an unsealed segment");
  if (storage.device != state_.file.device)
    throw ProtocolError("a storage lies in a segment of another device");
  if (!is_on_device() && !state_.inherited) {
    occupy_pieces(storage);
  } else if (storage.offset + storage.bytes > state_.file.bytes) {
    throw ProtocolError("a storage lies outside its segment");
  }
  state_.occupied_bytes += storage.bytes;
}

void Segment::occupy_pieces(const proto::StorageSpec& storage) {
  // This also bounds the work below, which overlapping storages could multiply.
  if (storage.bytes > unregistered_bytes()) throw ProtocolError("storages take more than was reserved");
  const Pieces pieces = Pieces::covering(storage.offset, storage.bytes);
  const auto begin = state_.storages_in_piece.lower_bound(pieces.first);
  const auto end = state_.storages_in_piece.lower_bound(pieces.end());
  if (storage.offset + storage.bytes > state_.file.bytes ||
      std::cmp_not_equal(std::distance(begin, end), pieces.count)) {
    throw ProtocolError("a storage lies outside the reserved part of its segment");
  }
  for (auto piece = begin; piece != end; ++piece) ++piece->second;
}

void Segment::vacate(const proto::StorageSpec& storage) {
  state_.occupied_bytes -= storage.bytes;
  if (!is_on_device() && !state_.inherited) vacate_pieces(storage);
  if (!state_.owner) return;
  if (is_borrowed()) return outbox_.returned(*state_.owner, storage.id);
  outbox_.freed(*state_.owner, storage);
}

void Segment::vacate_pieces(const proto::StorageSpec& storage) {
  const Pieces pieces = Pieces::covering(storage.offset, storage.bytes);
  auto piece = state_.storages_in_piece.find(pieces.first);
  for (std::uint64_t left = pieces.count; left > 0; --left, ++piece) --piece->second;
  if (!state_.owner) reclaim_empty(pieces);
}

void Segment::disown() {
  state_.owner.reset();
  if (is_borrowed()) {
    for (const PeerId peer : state_.informed) outbox_.owner_gone(peer, id_);
  }
  reclaim_empty(Pieces::covering(0, state_.file.bytes));
}

void Segment::reclaim_empty(Pieces pieces) {
  if (is_sealed()) return;  // The kernel frees a sealed file whole or not at all.
  auto next = state_.storages_in_piece.lower_bound(pieces.first);
  const auto end = state_.storages_in_piece.lower_bound(pieces.end());
  while (next != end) {
    Pieces run{next->first, 0};
    for (; next != end && next->first == run.end() && next->second == 0; ++run.count) {
      next = state_.storages_in_piece.erase(next);
    }
    if (run.count == 0) {
      ++next;
      continue;
    }
    outbox_.punch(state_.file.descriptor, run.offset(), run.bytes());
    for (const PeerId pinner : state_.pinners) outbox_.punched(pinner, id_, run);
    state_.quota_charge.shrink(bytes_in(run));
  }
}

void Segment::share_with(PeerId peer) {
  if (!state_.informed.insert(peer).second) return;
  note_user(peer);
  outbox_.share_segment(peer, id_, state_.file);
  if (is_borrowed() && !state_.owner) outbox_.owner_gone(peer, id_);
}

void Segment::note_user(PeerId peer) {
  if (state_.users.insert(peer).second) recorder_.segment_used(id_, peer);
}

void Segment::forget(PeerId peer) {
  unshare(peer);
  state_.users.erase(peer);
}

void Segment::unshare(PeerId peer) {
  state_.informed.erase(peer);
  state_.pinners.erase(peer);
}

std::uint64_t Segment::unregistered_bytes() const {
  return state_.quota_charge.bytes() - std::min(state_.quota_charge.bytes(), state_.occupied_bytes);
}

void Segment::save(Saver& saver) const {
  // record_of() has `owner` and `file`. The storages give `occupied_bytes` again, and the count in each
  // piece.
  const auto& [owner, file, quota_charge, limit_charge, inherited, storages_in_piece, occupied_bytes,
               stranded, users, informed, pinners] = state_;
  saver.write(record_of(*this));
  for (const PeerId user : users) saver.write(use_record(id_, user));
  if (!saver.is_upgrade()) return;
  journal::Record record;
  journal::SegmentState& saved = *record.mutable_segment_state();
  saved.set_id(id_);
  saved.set_charged_bytes(quota_charge.bytes());
  saved.set_payer(limit_charge.payer());
  saved.set_inherited(inherited);
  for (const auto& [piece, storages] : storages_in_piece) saved.add_reserved_pieces(piece);
  for (const proto::StorageSpec& spec : stranded) proto::append_storage(*saved.mutable_stranded(), spec);
  saved.mutable_informed()->Add(informed.begin(), informed.end());
  saved.mutable_pinners()->Add(pinners.begin(), pinners.end());
  saver.write(record);
}

void Segment::restore_as_inherited() {
  state_.inherited = true;
  if (is_on_device() && !is_borrowed()) recharge(state_.file.bytes);
}

void Segment::restore(Restorer& restorer, const journal::SegmentState& saved) {
  recharge(saved.charged_bytes());
  state_.limit_charge = {
      restorer.limit_of(saved.payer(), is_borrowed() ? Resource::handles : Resource::segments), 1};
  state_.inherited = saved.inherited();
  for (const std::uint64_t piece : saved.reserved_pieces()) {
    check_record(!state_.inherited && !is_on_device() && bytes_in({piece, 1}) > 0, "piece");
    state_.storages_in_piece.emplace(piece, 0);
  }
  for (const proto::StorageSpec& spec : proto::read_storages(saved.stranded())) {
    occupy(spec);
    strand(spec);
  }
  state_.informed.insert(saved.informed().begin(), saved.informed().end());
  state_.pinners.insert(saved.pinners().begin(), saved.pinners().end());
}

}  // namespace tensorbus::core
