#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "daemon/core/outbox.h"
#include "daemon/server/session.h"
#include "daemon/server/warning_log.h"

namespace tensorbus::server {

// Turns what the core reports into events, and knows which sessions to flush and when.
// Credit and small frees ride with other traffic, because a wake-up costs more than they are worth.
class EventWriter final : public core::Outbox {
 public:
  struct Punch {
    base::SharedFd file;
    std::uint64_t offset;
    std::uint64_t bytes;
  };

  explicit EventWriter(WarningLog& warnings) : warnings_(warnings) {}

  void add(Session& session) { addresses_.emplace(session.peer(), Address{&session}); }
  void remove(core::PeerId peer) { addresses_.erase(peer); }
  void remove_all() { addresses_.clear(); }
  std::vector<Punch> take_punches() { return std::exchange(punches_, {}); }

  // `event` has the reply, but for its id.
  void reply(core::Call call, wire::Event& event, const core::Delivery& delivery = {});

  void flush_now(core::PeerId peer);
  void flush_within(core::PeerId peer, std::chrono::milliseconds delay);
  // A session that is due for a flush by `now`, or null.
  Session* take_due(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  void answer(core::Call call, std::uint64_t number) override;
  void deliver(core::Call call, const core::Delivery& delivery) override;
  void refuse(core::Call call, const Error& reason) override;
  void refuse_unseen(core::Call call, std::span<const proto::DeviceId> devices) override;
  void raise_credit(core::PeerId peer, proto::HandleId handle, std::uint64_t limit) override;
  void lower_credit(core::PeerId peer, proto::HandleId handle, std::uint64_t limit) override;
  void refuse_send(core::PeerId peer, proto::HandleId handle, const Error& reason) override;
  void readable(core::PeerId peer, proto::HandleId handle) override;
  void cancelled(core::PeerId worker, proto::CallKey call) override;
  void caller_gone(core::PeerId worker, std::uint64_t inbox) override;
  void report_failed_job(std::string_view what) override { warnings_.add(WarningKind::failed_job, what); }
  void report_eviction(std::string_view what) override;
  void share_board(core::PeerId peer, core::SeatAtBoard its_seat, const base::SharedFd& file) override;
  void share_lane(core::PeerId peer, core::SeatAtBoard senders_seat, const base::SharedFd& file) override;
  void board_gone(core::PeerId peer, core::SeatAtBoard board) override;
  void report_damage(std::string_view what) override { warnings_.add(WarningKind::damaged_board, what); }
  void share_segment(core::PeerId peer, proto::SegmentId segment, const core::SegmentFile& file) override;
  void segment_gone(core::PeerId peer, proto::SegmentId segment) override;
  void owner_gone(core::PeerId peer, proto::SegmentId segment) override;
  void punched(core::PeerId peer, proto::SegmentId segment, proto::Extent pages) override;
  void freed(core::PeerId owner, const proto::StorageSpec& storage) override;
  void returned(core::PeerId lender, proto::StorageId storage) override;
  void ask_to_trim(core::PeerId owner, std::chrono::milliseconds period) override;
  void punch(const base::SharedFd& file, std::uint64_t offset, std::uint64_t bytes) override;

 private:
  struct Address {
    Session* session;
    bool urgent = false;
    bool scheduled = false;
  };

  Address* find(core::PeerId peer);
  void send(core::PeerId peer, const wire::Event& event, base::SharedFd descriptor = nullptr);

  WarningLog& warnings_;
  std::unordered_map<core::PeerId, Address> addresses_;
  std::deque<core::PeerId> urgent_;
  std::multimap<core::Time, core::PeerId> scheduled_;
  std::vector<Punch> punches_;
};

}  // namespace tensorbus::server
