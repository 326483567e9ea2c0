#include "daemon/core/segments.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/restorer.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

// How long a stopped owner can delay the refusal of someone else's allocation.
constexpr std::chrono::milliseconds trim_patience{200};

}  // namespace

Segments::Segments(QuotaLimits limits, Shortage shortage, Accounts& accounts, Outbox& outbox,
                   Recorder& recorder)
    : device_limit_(limits.device_bytes),
      shortage_(std::move(shortage)),
      accounts_(accounts),
      outbox_(outbox),
      recorder_(recorder) {
  state_.quotas[proto::host].limit = limits.host_bytes;
}

const Quota& Segments::add_device(DeviceId device, std::uint64_t total_bytes) {
  const auto is_unused = [](const auto& entry) {
    return entry.first != proto::host && entry.second.charges == 0;
  };
  if (state_.quotas.size() > proto::max_devices && !state_.quotas.contains(device) &&
      std::erase_if(state_.quotas, is_unused) == 0) {
    throw base::error(ErrorCode::unavailable, "a broker serves at most {} GPUs", proto::max_devices);
  }
  Quota& quota = state_.quotas[device];
  // So no client's wrong figure can stand in another's way.
  quota.limit = device_limit_.value_or(std::max(quota.limit, total_bytes));
  return quota;
}

SegmentId Segments::add(PeerId owner, SegmentFile file) {
  LimitCharge charge =
      accounts_.charge(owner, file.ipc_handle.empty() ? Resource::segments : Resource::handles);
  std::shared_ptr<Segment> segment = make(++state_.last_id, owner, std::move(file), std::move(charge));
  recorder_.add(records::Counters{.last_segment = state_.last_id});
  segment->note_mapped_by(owner);
  state_.owned.emplace(OwnedKey{owner, state_.last_id}, std::move(segment));
  return state_.last_id;
}

std::shared_ptr<Segment> Segments::make(SegmentId id, std::optional<PeerId> owner, SegmentFile file,
                                        LimitCharge charge) {
  Quota& charged = state_.quotas.at(file.device);
  const auto remove = [this, id](const Segment* segment) {
    state_.all.erase(id);
    delete segment;
  };
  std::shared_ptr<Segment> segment(
      new Segment(id, owner, std::move(file), charged, std::move(charge), outbox_, recorder_), remove);
  state_.all.emplace(id, segment);
  return segment;
}

void Segments::visit(const std::function<void(Segment&)>& visitor) const {
  for (const auto& [id, segment] : state_.all) visitor(*segment.lock());
}

const std::shared_ptr<Segment>& Segments::owned(PeerId peer, SegmentId segment) const {
  const auto found = state_.owned.find({peer, segment});
  if (found == state_.owned.end())
    throw proto::ProtocolError("a request names a segment that is not its sender's");
  return found->second;
}

void Segments::reserve(Call call, SegmentId segment, proto::Pieces pieces, Time now) {
  Segment& target = *owned(call.peer, segment);
  if (target.bytes_in(pieces) > target.quota().limit) throw out_of_quota(target, pieces);
  if (target.try_reserve(pieces)) return outbox_.answer(call, 0);

  state_.waiting.push_back(
      {call, segment, pieces, now + trim_patience, now + longest_grace + 2 * trim_patience});
  ask_owners_to_trim();
}

void Segments::report_full_device(Time now) {
  if (now < state_.next_report) return;
  state_.next_report = now + trim_patience / 2;
  ask_owners_to_trim();
}

void Segments::ask_owners_to_trim() {
  for (auto next = state_.owned.begin(); next != state_.owned.end();
       next = of_peer(state_.owned, next->first.first).end()) {
    outbox_.ask_to_trim(next->first.first, trim_patience);
  }
}

void Segments::advance(Time now, const std::set<DeviceId>& in_grace) {
  bool has_renewed = false;
  state_.waiting.remove_if([&](Reservation& waiter) {
    Segment& target = *owned(waiter.call.peer, waiter.segment);
    if (target.try_reserve(waiter.pieces)) {
      outbox_.answer(waiter.call, 0);
      return true;
    }
    waiter.saw_grace_holds = waiter.saw_grace_holds || in_grace.contains(target.file().device);
    if (now < waiter.deadline) return false;
    // What a grace hold gives back may go to an owner, which then has to be asked for it.
    if (std::exchange(waiter.saw_grace_holds, false) && now < waiter.last_renewal) {
      waiter.deadline = now + trim_patience;
      has_renewed = true;
      return false;
    }
    const Quota& quota = target.quota();
    shortage_.make_room(target.file().device,
                        quota.used + target.bytes_to_reserve(waiter.pieces) - quota.limit);
    target.try_reserve(waiter.pieces) ? outbox_.answer(waiter.call, 0)
                                      : outbox_.refuse(waiter.call, out_of_quota(target, waiter.pieces));
    return true;
  });
  if (has_renewed) ask_owners_to_trim();
}

std::optional<Time> Segments::next_deadline() const {
  if (state_.waiting.empty()) return std::nullopt;
  return std::ranges::min(state_.waiting, {}, &Reservation::deadline).deadline;
}

void Segments::disown(PeerId peer, SegmentId segment) {
  owned(peer, segment)->disown();
  state_.waiting.remove_if([&](const Reservation& waiter) {
    if (waiter.segment != segment) return false;
    outbox_.refuse(waiter.call, base::error(ErrorCode::closed, "the segment was given up"));
    return true;
  });
  state_.owned.erase({peer, segment});
}

void Segments::unshare(PeerId peer, SegmentId segment) {
  if (const auto found = state_.all.find(segment); found != state_.all.end())
    found->second.lock()->unshare(peer);
}

void Segments::report_punches(PeerId peer, SegmentId segment) {
  if (const auto found = state_.all.find(segment); found != state_.all.end())
    found->second.lock()->report_punches_to(peer);
}

void Segments::forget(PeerId peer) {
  for (const auto& [id, segment] : state_.all) segment.lock()->unshare(peer);
  for (const OwnedKey& key : keys_of_peer(state_.owned, peer)) disown(peer, key.second);
}

std::uint64_t Segments::unregistered_bytes(PeerId owner, DeviceId device) const {
  std::uint64_t bytes = 0;
  for (const auto& [key, segment] : of_peer(state_.owned, owner)) {
    if (segment->file().device == device) bytes += segment->unregistered_bytes();
  }
  return bytes;
}

Error Segments::out_of_quota(const Segment& segment, proto::Pieces pieces) const {
  const DeviceId device = segment.file().device;
  const std::string holders = shortage_.describe_holders(device);
  return base::error(ErrorCode::out_of_memory,
                     "cannot reserve {}{}: {} of the broker's {} are in use{}. Free some, or raise "
                     "tensorbusd {}.",
                     base::describe_bytes(segment.bytes_in(pieces)),
                     segment.is_on_device() ? " on " + proto::describe_device(device) : "",
                     base::describe_bytes(segment.quota().used), base::describe_bytes(segment.quota().limit),
                     holders.empty() ? "" : " (" + holders + ")",
                     segment.is_on_device() ? "--device-quota" : "--quota");
}

void Segments::save(Recorder& recorder) const {
  // Each segment's records give its quota, and its place in `owned`. A client tells of a GPU again before it
  // adds a segment there, and `next_report` only limits a rate.
  const auto& [quotas, last_id, next_report, all, owned, waiting] = state_;
  recorder.add(records::Counters{.last_segment = last_id});
  for (const auto& [id, segment] : all) segment.lock()->save(recorder);
}

void Segments::restore(Restorer& restorer) {
  state_.last_id = restorer.saved.counters.last_segment;
  for (const auto& [id, saved] : restorer.saved.segments) {
    check_record(saved.record.id == id && id <= state_.last_id, "segment");
    restore_segment(restorer, saved);
  }
}

void Segments::restore_segment(Restorer& restorer, const Snapshot::Segment& saved) {
  const records::Segment& facts = saved.record;
  const PeerId owner = facts.owner;
  check_record(facts.state <= static_cast<std::uint32_t>(proto::SegmentState::sealed) &&
                   facts.bytes <= proto::max_segment_bytes &&
                   (owner == 0 || restorer.saved.peers.contains(owner)),
               "segment");
  SegmentFile file{restorer.file_named(facts.file), facts.bytes,
                   static_cast<proto::SegmentState>(facts.state), facts.device, facts.ipc_handle};
  if (file.device != proto::host) add_device(file.device, facts.device_quota);
  LimitCharge charge(
      restorer.limit_of(facts.payer, file.ipc_handle.empty() ? Resource::segments : Resource::handles), 1);
  const auto segment =
      make(facts.id, owner != 0 ? std::optional(owner) : std::nullopt, std::move(file), std::move(charge));
  if (owner != 0) state_.owned.emplace(OwnedKey{owner, facts.id}, segment);
  segment->restore(saved);
  restorer.segments.emplace(facts.id, segment);
}

}  // namespace tensorbus::core
