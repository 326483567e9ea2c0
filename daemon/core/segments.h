#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/segment.h"

namespace tensorbus::core {

// How long a peer's holds can outlast its connection.
inline constexpr std::chrono::seconds longest_grace{3};

struct QuotaLimits {
  std::uint64_t host_bytes = 0;
  // For each GPU. Without one, it is all that the GPU has.
  std::optional<std::uint64_t> device_bytes{};
};

// All segments, and the quotas that they share.
class Segments {
 public:
  // What to do about a reservation that trimming has made no room for.
  struct Shortage {
    // Frees so many bytes of the device's quota if it can, and otherwise nothing.
    std::function<void(DeviceId, std::uint64_t bytes)> make_room;
    // Says who has the device's memory, for the message of a refusal.
    std::function<std::string(DeviceId)> describe_holders;
  };

  Segments(QuotaLimits limits, Shortage shortage, Accounts& accounts, Outbox& outbox, Recorder& recorder);

  // The broker has no CUDA, so a client tells it of a GPU, before it adds a segment there.
  const Quota& add_device(DeviceId device, std::uint64_t total_bytes);
  SegmentId add(PeerId owner, SegmentFile file);
  // Throws ProtocolError unless the peer owns the segment.
  [[nodiscard]] const std::shared_ptr<Segment>& owned(PeerId peer, SegmentId segment) const;

  [[nodiscard]] bool is_owned_by(PeerId peer, SegmentId segment) const {
    return state_.owned.contains({peer, segment});
  }

  void visit(const std::function<void(Segment&)>& visitor) const;

  // Answers at once if the quota has room. If not, asks owners to trim, and lets advance() answer.
  void reserve(Call call, SegmentId segment, proto::Pieces pieces, Time now);
  // Asks owners to trim too, unless it has just done so. Its caller waits for nothing, and so could flood
  // them.
  void report_full_device(Time now);
  // Answers the reservations that fit by now. For those that have waited too long it makes room, or else
  // refuses them. They wait longer for the devices on which grace_holds keep memory.
  void advance(Time now, const std::set<DeviceId>& in_grace);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  void disown(PeerId peer, SegmentId segment);
  void unshare(PeerId peer, SegmentId segment);
  void report_punches(PeerId peer, SegmentId segment);
  void forget(PeerId peer);

  [[nodiscard]] const Quota& quota() const { return state_.quotas.at(proto::host); }
  // The host's too.
  [[nodiscard]] const std::map<DeviceId, Quota>& quotas() const { return state_.quotas; }
  [[nodiscard]] std::size_t count() const { return state_.all.size(); }
  [[nodiscard]] std::uint64_t unregistered_bytes(PeerId owner, DeviceId device) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  using OwnedKey = std::pair<PeerId, SegmentId>;

  struct Reservation {
    Call call;
    SegmentId segment;
    proto::Pieces pieces;
    Time deadline;
    Time last_renewal;
    bool saw_grace_holds = false;  // Since owners were last asked to trim for it.
  };

  std::shared_ptr<Segment> make(SegmentId id, std::optional<PeerId> owner, SegmentFile file,
                                LimitCharge charge);
  [[nodiscard]] Error out_of_quota(const Segment& segment, proto::Pieces pieces) const;

  void ask_owners_to_trim();
  void restore_segment(Restorer& restorer, const Snapshot::Segment& saved);

  struct State {
    std::map<DeviceId, Quota> quotas;
    SegmentId last_id = proto::no_segment;
    Time next_report{};
    std::map<SegmentId, std::weak_ptr<Segment>> all;
    std::map<OwnedKey, std::shared_ptr<Segment>> owned;
    std::list<Reservation> waiting;
  };

  std::optional<std::uint64_t> device_limit_;
  Shortage shortage_;
  Accounts& accounts_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
