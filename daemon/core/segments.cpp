#include "daemon/core/segments.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

// How long a stopped owner can delay the refusal of someone else's allocation.
constexpr std::chrono::milliseconds trim_patience{200};

}  // namespace

Segments::Segments(QuotaLimits limits, std::function<std::string(DeviceId)> describe_holders,
                   Accounts& accounts, Outbox& outbox, Recorder& recorder)
    : quotas_{{proto::host, {.limit = limits.host_bytes}}},
      device_limit_(limits.device_bytes),
      describe_holders_(std::move(describe_holders)),
      accounts_(accounts),
      outbox_(outbox),
      recorder_(recorder) {}

const Quota& Segments::add_device(DeviceId device, std::uint64_t total_bytes) {
  const auto is_unused = [](const auto& entry) {
    return entry.first != proto::host && entry.second.charges == 0;
  };
  if (quotas_.size() > proto::max_devices && !quotas_.contains(device) &&
      std::erase_if(quotas_, is_unused) == 0) {
    throw base::error(ErrorCode::unavailable, "a broker serves at most {} GPUs", proto::max_devices);
  }
  Quota& quota = quotas_[device];
  // So no client's wrong figure can stand in another's way.
  quota.limit = device_limit_.value_or(std::max(quota.limit, total_bytes));
  return quota;
}

SegmentId Segments::add(PeerId owner, SegmentFile file) {
  LimitCharge charge =
      accounts_.charge(owner, file.ipc_handle.empty() ? Resource::segments : Resource::handles);
  std::shared_ptr<Segment> segment = make(++last_id_, owner, std::move(file), std::move(charge));
  if (segment->file().state != proto::SegmentState::staged) recorder_.segment_ready(*segment);
  segment->note_user(owner);
  segment->note_mapped_by(owner);
  owned_.emplace(OwnedKey{owner, last_id_}, std::move(segment));
  return last_id_;
}

std::shared_ptr<Segment> Segments::make(SegmentId id, std::optional<PeerId> owner, SegmentFile file,
                                        LimitCharge charge) {
  Quota& charged = quotas_.at(file.device);
  const auto remove = [this, id](const Segment* segment) {
    all_.erase(id);
    delete segment;
  };
  std::shared_ptr<Segment> segment(
      new Segment(id, owner, std::move(file), charged, std::move(charge), outbox_, recorder_), remove);
  all_.emplace(id, segment);
  return segment;
}

std::shared_ptr<Segment> Segments::inherited(SegmentId segment) const {
  const auto found = all_.find(segment);
  if (found == all_.end() || !found->second.lock()->is_inherited()) {
    throw proto::ProtocolError("it has memory from before a crash that the broker no longer has");
  }
  return found->second.lock();
}

void Segments::return_to(PeerId lender, SegmentId segment) {
  const std::shared_ptr<Segment> lent = inherited(segment);
  const std::optional<PeerId> ghost = lent->owner();
  if (!ghost || !kept_for_ghosts_.contains({*ghost, segment})) {
    throw proto::ProtocolError("it claims a segment whose lender is not expected back");
  }
  owned_.erase({*ghost, segment});
  owned_.emplace(OwnedKey{lender, segment}, lent);
  lent->return_to(lender);
}

void Segments::keep_for(PeerId ghost, PeerId like) {
  for (const OwnedKey& key : keys_of_peer(kept_for_ghosts_, like)) {
    const std::shared_ptr<Segment>& segment = kept_for_ghosts_.at(key);
    if (segment->is_on_device()) continue;
    segment->note_user(ghost);
    kept_for_ghosts_.emplace(OwnedKey{ghost, key.second}, segment);
  }
}

void Segments::visit_inherited(const std::function<void(Segment&)>& visitor) const {
  for (const auto& [id, known] : all_) {
    if (const auto segment = known.lock(); segment->is_inherited()) visitor(*segment);
  }
}

const std::shared_ptr<Segment>& Segments::owned(PeerId peer, SegmentId segment) const {
  const auto found = owned_.find({peer, segment});
  if (found == owned_.end()) throw proto::ProtocolError("a request names a segment that is not its sender's");
  return found->second;
}

void Segments::reserve(Call call, SegmentId segment, proto::Pieces pieces, Time now) {
  Segment& target = *owned(call.peer, segment);
  if (target.bytes_in(pieces) > target.quota().limit) throw out_of_quota(target, pieces);
  if (target.try_reserve(pieces)) return outbox_.answer(call, 0);

  waiting_.push_back({call, segment, pieces, now + trim_patience, now + longest_grace + 2 * trim_patience});
  ask_owners_to_trim();
}

void Segments::report_full_device(Time now) {
  if (now < next_report_) return;
  next_report_ = now + trim_patience / 2;
  ask_owners_to_trim();
}

void Segments::ask_owners_to_trim() {
  for (auto next = owned_.begin(); next != owned_.end(); next = of_peer(owned_, next->first.first).end()) {
    outbox_.ask_to_trim(next->first.first, trim_patience);
  }
}

void Segments::advance(Time now, const std::set<DeviceId>& in_grace) {
  bool has_renewed = false;
  waiting_.remove_if([&](Reservation& waiter) {
    Segment& target = *owned(waiter.call.peer, waiter.segment);
    if (target.try_reserve(waiter.pieces)) {
      outbox_.answer(waiter.call, 0);
      return true;
    }
    waiter.saw_grace_holds = waiter.saw_grace_holds || in_grace.contains(target.file().device);
    if (now < waiter.deadline) return false;
    // What a departure gives back may go to an owner, which then has to be asked for it.
    if (std::exchange(waiter.saw_grace_holds, false) && now < waiter.last_renewal) {
      waiter.deadline = now + trim_patience;
      has_renewed = true;
      return false;
    }
    outbox_.refuse(waiter.call, out_of_quota(target, waiter.pieces));
    return true;
  });
  if (has_renewed) ask_owners_to_trim();
}

std::optional<Time> Segments::next_deadline() const {
  if (waiting_.empty()) return std::nullopt;
  return std::ranges::min(waiting_, {}, &Reservation::deadline).deadline;
}

void Segments::disown(PeerId peer, SegmentId segment) {
  owned(peer, segment)->disown();
  waiting_.remove_if([&](const Reservation& waiter) {
    if (waiter.segment != segment) return false;
    outbox_.refuse(waiter.call, base::error(ErrorCode::closed, "the segment was given up"));
    return true;
  });
  owned_.erase({peer, segment});
}

void Segments::unshare(PeerId peer, SegmentId segment) {
  if (const auto found = all_.find(segment); found != all_.end()) found->second.lock()->unshare(peer);
}

void Segments::report_punches(PeerId peer, SegmentId segment) {
  if (const auto found = all_.find(segment); found != all_.end())
    found->second.lock()->report_punches_to(peer);
}

void Segments::forget(PeerId peer) {
  for (const auto& [id, segment] : all_) segment.lock()->forget(peer);
  for (const OwnedKey& key : keys_of_peer(owned_, peer)) disown(peer, key.second);
  for (const OwnedKey& key : keys_of_peer(kept_for_ghosts_, peer)) kept_for_ghosts_.erase(key);
}

std::uint64_t Segments::unregistered_bytes(PeerId owner, DeviceId device) const {
  std::uint64_t bytes = 0;
  for (const auto* segments : {&owned_, &kept_for_ghosts_}) {
    for (const auto& [key, segment] : of_peer(*segments, owner)) {
      if (segment->file().device == device) bytes += segment->unregistered_bytes();
    }
  }
  return bytes;
}

Error Segments::out_of_quota(const Segment& segment, proto::Pieces pieces) const {
  const DeviceId device = segment.file().device;
  const std::string holders = describe_holders_(device);
  return base::error(ErrorCode::out_of_memory,
                     "cannot reserve {}{}: {} of the broker's {} are in use{}. Free some, or raise "
                     "tensorbusd {}.",
                     base::describe_bytes(segment.bytes_in(pieces)),
                     segment.is_on_device() ? " on " + proto::describe_device(device) : "",
                     base::describe_bytes(segment.quota().used), base::describe_bytes(segment.quota().limit),
                     holders.empty() ? "" : " (" + holders + ")",
                     segment.is_on_device() ? "--device-quota" : "--quota");
}

}  // namespace tensorbus::core
