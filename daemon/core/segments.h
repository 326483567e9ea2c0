#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/core/segment.h"

namespace tensorbus::core {

// All segments, and the quota that they share.
class Segments {
 public:
  // `describe_holders` says who has the memory, for the message of a refusal.
  Segments(std::uint64_t quota_bytes, std::function<std::string()> describe_holders, Outbox& outbox);

  SegmentId add(PeerId owner, Segment::File file);
  // Throws ProtocolError unless the peer owns the segment.
  [[nodiscard]] const std::shared_ptr<Segment>& owned(PeerId peer, SegmentId segment) const;

  // Answers at once if the quota has room. If not, asks owners to trim, and lets advance() answer.
  void reserve(Call call, SegmentId segment, proto::Pieces pieces, Time now);
  // Answers the reservations that fit by now, and refuses those that have waited too long.
  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  void disown(PeerId peer, SegmentId segment);
  void unshare(PeerId peer, SegmentId segment);
  void forget(PeerId peer);

  [[nodiscard]] const Quota& quota() const { return quota_; }
  [[nodiscard]] std::size_t count() const { return all_.size(); }
  [[nodiscard]] std::uint64_t unregistered_bytes(PeerId owner) const;

 private:
  using OwnedKey = std::pair<PeerId, SegmentId>;

  struct Reservation {
    Call call;
    SegmentId segment;
    proto::Pieces pieces;
    Time deadline;
  };

  [[nodiscard]] Error out_of_quota(std::uint64_t bytes) const;

  Quota quota_;
  std::function<std::string()> describe_holders_;
  Outbox& outbox_;
  SegmentId last_id_ = proto::no_segment;
  std::map<SegmentId, Segment*> all_;
  std::map<OwnedKey, std::shared_ptr<Segment>> owned_;
  std::list<Reservation> waiting_;
};

}  // namespace tensorbus::core
