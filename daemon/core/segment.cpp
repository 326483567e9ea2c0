#include "daemon/core/segment.h"

#include <algorithm>

#include "base/system_limits.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

using proto::Pieces;
using proto::ProtocolError;

Extent extent_of(const proto::StorageSpec& storage) {
  return {storage.offset, storage.offset + storage.bytes};
}

}  // namespace

Segment::Segment(SegmentId id, std::optional<PeerId> owner, SegmentFile file, Quota& quota,
                 LimitCharge charge, Outbox& outbox, Recorder& recorder)
    : id_(id),
      outbox_(outbox),
      recorder_(recorder),
      state_{owner, std::move(file), QuotaCharge(quota), std::move(charge)} {
  record(recorder_);
}

Segment::~Segment() {
  recorder_.add(records::GoneSegment{id_});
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

std::uint64_t Segment::bytes_to_reserve(Pieces pieces) const {
  if (is_on_device()) return state_.file.bytes - state_.quota_charge.bytes();
  return state_.pages.missing({pieces.offset(), pieces.offset() + bytes_in(pieces)});
}

bool Segment::try_reserve(Pieces pieces) {
  if (is_borrowed()) return true;
  if (!state_.quota_charge.try_grow(bytes_to_reserve(pieces))) return false;
  if (is_on_device()) {
    record(recorder_);
    return true;
  }
  const Extent wanted{pieces.offset(), pieces.offset() + bytes_in(pieces)};
  state_.pages.reserve(wanted);
  recorder_.add(records::Pages{id_, wanted, true});
  return true;
}

void Segment::surrender(Extent pages) {
  std::ignore = bytes_in(Pieces::covering(pages.begin, pages.bytes()));
  if (!goes_by_the_page() || !state_.pages.has_pieces_of(pages) || state_.pages.has_storages(pages)) {
    throw ProtocolError("a surrendered piece is not reserved, or still has a storage");
  }
  give_up(pages);
}

void Segment::give_up(Extent pages) {
  state_.pages.give_up(pages);
  state_.quota_charge.resize(state_.pages.reserved_bytes());
  recorder_.add(records::Pages{id_, pages, false});
  for (const PeerId pinner : state_.pinners) outbox_.punched(pinner, id_, pages);
}

void Segment::attach(base::SharedFd descriptor) {
  if (!is_on_device() || state_.file.state != proto::SegmentState::staged ||
      state_.quota_charge.bytes() != state_.file.bytes) {
    throw ProtocolError("a descriptor is attached to a segment that is not reserved for one");
  }
  state_.file.descriptor = std::move(descriptor);
  state_.file.state = proto::SegmentState::writable;
  record(recorder_);
}

void Segment::mark_sealed() {
  state_.file.state = proto::SegmentState::sealed;
  record(recorder_);
}

// This also bounds the work of occupy(), which overlapping storages could multiply.
void Segment::check_has_room_for(const proto::StorageSpec& storage) const {
  if (!is_on_device() && state_.file.state != proto::SegmentState::staged &&
      storage.bytes > unregistered_bytes())
    throw ProtocolError("storages take more than was reserved");
}

void Segment::occupy(const proto::StorageSpec& storage) {
  if (state_.file.state == proto::SegmentState::staged)
    throw ProtocolError("a storage lies in an unsealed segment");
  if (storage.device != state_.file.device)
    throw ProtocolError("a storage lies in a segment of another device");
  const bool is_inside = extent_of(storage).end <= state_.file.bytes;
  if (is_on_device() && !is_inside) throw ProtocolError("a storage lies outside its segment");
  if (!is_on_device() && (!is_inside || state_.pages.missing(extent_of(storage)) > 0))
    throw ProtocolError("a storage lies outside the reserved part of its segment");
  if (goes_by_the_page()) state_.pages.occupy(extent_of(storage));
  state_.occupied_bytes += storage.bytes;
}

void Segment::vacate(const proto::StorageSpec& storage) {
  state_.occupied_bytes -= storage.bytes;
  if (goes_by_the_page()) state_.pages.vacate(extent_of(storage));
  if (!state_.owner) return reclaim_spare(extent_of(storage));
  if (is_borrowed()) return outbox_.returned(*state_.owner, storage.id);
  outbox_.freed(*state_.owner, storage);
}

void Segment::disown() {
  state_.owner.reset();
  record(recorder_);
  if (is_borrowed()) {
    for (const PeerId peer : state_.informed) outbox_.owner_gone(peer, id_);
  }
  punch_again();
}

void Segment::reclaim_spare(Extent within) {
  if (!goes_by_the_page()) return;
  for (const Extent run : state_.pages.spare(within)) {
    outbox_.punch(state_.file.descriptor, run.begin, run.bytes());
    give_up(run);
  }
}

// Pages that were never reserved may have memory too: mlockall() fills every hole of a mapping.
void Segment::punch_again() {
  if (state_.owner || !goes_by_the_page()) return;
  for (const Extent run : state_.pages.spare({0, state_.file.bytes})) give_up(run);
  std::vector<Extent> kept = state_.pages.reserved();
  kept.push_back({proto::round_up(state_.file.bytes, base::page_bytes()), 0});
  for (std::uint64_t hole = 0; const Extent run : kept) {
    if (run.begin > hole) outbox_.punch(state_.file.descriptor, hole, run.begin - hole);
    hole = run.end;
  }
}

void Segment::share_with(PeerId peer) {
  if (state_.informed.contains(peer)) return;
  note_mapped_by(peer);
  outbox_.share_segment(peer, id_, state_.file);
  if (is_borrowed() && !state_.owner) outbox_.owner_gone(peer, id_);
}

void Segment::note_mapped_by(PeerId peer) {
  if (state_.informed.insert(peer).second) record_mapper(recorder_, peer);
}

void Segment::report_punches_to(PeerId peer) {
  if (state_.pinners.insert(peer).second) record_mapper(recorder_, peer);
}

void Segment::unshare(PeerId peer) {
  if (state_.informed.erase(peer) + state_.pinners.erase(peer) > 0) record_mapper(recorder_, peer);
}

std::uint64_t Segment::unregistered_bytes() const {
  return state_.quota_charge.bytes() - std::min(state_.quota_charge.bytes(), state_.occupied_bytes);
}

void Segment::record(Recorder& recorder) const {
  const auto& [descriptor, bytes, state, device, ipc_handle] = state_.file;
  recorder.add(records::Segment{id_, recorder.name_of(descriptor), bytes, static_cast<std::uint32_t>(state),
                                state_.owner.value_or(0), state_.limit_charge.payer(), device,
                                is_on_device() ? quota().limit : 0, ipc_handle,
                                is_on_device() && state_.quota_charge.bytes() > 0});
}

void Segment::record_mapper(Recorder& recorder, PeerId peer) const {
  recorder.add(records::Mapper{id_, peer, state_.informed.contains(peer), state_.pinners.contains(peer)});
}

void Segment::save(Recorder& recorder) const {
  // record() has the first four. The storages give `occupied_bytes` again, and which pages are in use.
  const auto& [owner, file, quota_charge, limit_charge, pages, occupied_bytes, informed, pinners] = state_;
  record(recorder);
  for (const Extent run : pages.reserved()) recorder.add(records::Pages{id_, run, true});
  for (const PeerId peer : informed) record_mapper(recorder, peer);
  for (const PeerId peer : pinners) record_mapper(recorder, peer);
}

void Segment::restore(const Snapshot::Segment& saved) {
  for (const auto& [segment, run, are_reserved] : saved.pages) {
    check_record(!is_on_device() && run.begin <= run.end &&
                     run.end <= proto::round_up(state_.file.bytes, proto::piece_bytes),
                 "run of pages");
    are_reserved ? state_.pages.reserve(run) : state_.pages.give_up(run);
  }
  state_.quota_charge.resize(saved.record.is_reserved ? state_.file.bytes : state_.pages.reserved_bytes());
  for (const auto& [peer, mapper] : saved.mappers) {
    if (mapper.is_informed) state_.informed.insert(peer);
    if (mapper.pins) state_.pinners.insert(peer);
  }
}

}  // namespace tensorbus::core
