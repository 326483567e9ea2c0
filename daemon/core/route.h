#pragma once

#include <list>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>

#include <tensorbus/routes.h>

#include "daemon/core/leases.h"
#include "daemon/core/taken_requests.h"
#include "proto/backlog.h"

namespace tensorbus::core {

// The numbers are part of the journal.
enum class ChannelState : std::uint8_t { open, finished, end_seen, deleted, owner_gone };

struct Handle;

// As `channel "jobs"`.
std::string describe_route(RouteKind kind, std::string_view name);

// What puts each value into all its queues. A topic has a queue for each subscriber, and every other route
// has one, which its handles share.
struct Route final : QueueObserver {
  struct BlockedSender {
    Call call;
    Handle* handle;
  };

  // `number` is the journal's name for it.
  Route(RouteKind its_kind, std::string its_name, std::uint64_t its_serial, std::uint64_t its_number,
        Outbox& outbox, Recorder& recorder)
      : kind(its_kind),
        name(std::move(its_name)),
        serial(its_serial),
        number(its_number),
        leases(recorder),
        taken(number, outbox, recorder) {}

  // Not for a topic.
  Queue& queue() { return queues.front(); }
  [[nodiscard]] const Queue& queue() const { return queues.front(); }
  [[nodiscard]] std::size_t handle_count() const { return senders.size() + subscribers.size(); }
  // Whether a value may still come for this handle, though the queue is empty. A lease may come back after
  // the end, but two handles that each have one must not wait for each other.
  [[nodiscard]] bool may_have_more_for(HandleKey handle) const {
    return state == ChannelState::open || (!leases.all().empty() && leases.of(handle).empty());
  }

  [[nodiscard]] std::string describe() const { return describe_route(kind, name); }
  // What its end is to a sender, and to a receiver.
  [[nodiscard]] Error ended() const;
  [[nodiscard]] Error drained() const;
  [[nodiscard]] Error loss() const;

  // For a service: the worker has taken the request with this metadata.
  void note_taken(PeerId worker, std::string_view metadata);
  // For a service. False unless the worker has that call.
  bool note_answer(PeerId worker, const proto::Envelope& answer);
  // Whether the sender may have put a value with this metadata on its board. An answer is then noted.
  bool admit_from_board(PeerId sender, std::string_view metadata);
  // For an inbox.
  [[nodiscard]] bool refuses(const Bundle& part, std::uint64_t bound) const;

  void on_enter(const Bundle& bundle) override;
  void on_leave(const Bundle& bundle) override;
  void on_delivery(const Queue::Receiver& receiver, Queue::Entry value) override;

  const RouteKind kind;
  const std::string name;
  const std::uint64_t serial;
  const std::uint64_t number;
  ChannelState state = ChannelState::open;
  std::list<Queue> queues;
  std::set<Handle*> senders;  // All handles but the subscribers.
  std::set<Handle*> subscribers;
  std::list<BlockedSender> blocked;
  std::uint64_t sent = 0;
  std::uint64_t dropped = 0;
  LimitCharge end_charge;
  // From a damaged board, or from a journal of version 1, which kept no queued values through a crash.
  bool has_untold_loss = false;
  bool had_damaged_board = false;
  HandleKey owner{};  // The handle that it ends with, if any.
  Leases leases;

  // A service's.
  TakenRequests taken;
  std::unordered_map<std::uint64_t, PeerId> callers;  // By inbox.
  std::unordered_map<std::uint64_t, std::size_t> queued_by_inbox;
  CallTally tally;
  // An inbox's.
  std::shared_ptr<Route> service;
  proto::Backlog backlog;
};

struct Handle {
  HandleKey key;
  std::shared_ptr<Route> route;
  Queue* queue = nullptr;  // Null for a publisher.
  LimitCharge charge{};
  SharedLimit queued{};
  std::uint64_t inbox = 0;  // A caller's, by its serial.
  SharedLimit answers{};    // What pays for that.
  std::uint64_t sent = 0;
  std::uint64_t limit = 0;
  std::uint64_t highest_limit = 0;  // Sends may be on their way when a limit is lowered.
  bool watched = false;
  bool has_received = false;
  std::list<Queue>::iterator own_queue{};  // A subscriber's.

  [[nodiscard]] RouteRole role() const;
  [[nodiscard]] bool may_receive() const;
  [[nodiscard]] std::uint64_t credit() const { return limit - std::min(limit, sent); }
  // How many more values it may add.
  [[nodiscard]] std::uint64_t window() const;
  [[nodiscard]] const ClientLimit* brake() const;

  void save(Recorder& recorder) const;
};

}  // namespace tensorbus::core
