#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/route_listing.h"
#include "daemon/core/services.h"

namespace tensorbus::core {

// The handles to channels, topics and services, and what each may do with its route.
//
// A send is not answered, so a handle needs credit for it. Credit is counted against the queues alone, never
// against other handles' credit: that makes the capacity exact for one sender, and a stopped sender harmless.
class Channels {
 public:
  Channels(Board::Parts parts, const Peers& peers, std::uint64_t most_backlog_bytes)
      : accounts_(parts.accounts),
        outbox_(parts.outbox),
        recorder_(parts.recorder),
        peers_(peers),
        routes_(parts.storages, parts.outbox, parts.recorder),
        boards_(parts),
        services_(most_backlog_bytes, routes_, boards_, peers) {}

  using Capacity = std::optional<std::uint64_t>;
  struct Opened {
    std::uint64_t capacity;
    std::uint64_t serial;
  };
  // How a lease ends. The numbers are those of the wire.
  enum class Outcome : std::uint8_t { failed, done, unused };

  // With the serial of an earlier handle's channel, this handle finds any end that the earlier one would
  // have.
  Opened open_channel(HandleKey key, const std::string& name, Capacity capacity,
                      std::optional<std::uint64_t> rejoin = std::nullopt);
  // The channel starts empty, and ends with this handle.
  Opened open_owned(HandleKey key, const std::string& name, Capacity capacity);
  void open_publisher(HandleKey key, const std::string& topic);
  void subscribe(HandleKey key, const std::string& topic, std::uint64_t capacity, bool drop_oldest);
  Opened open_worker(HandleKey key, const std::string& service, Capacity capacity);
  // The capacity of an inbox is the most bytes of its backlog.
  Opened open_inbox(HandleKey key, const std::string& service);
  // These two take the serial of an inbox. An answerer is a worker's handle to that, for a lane there.
  Opened open_caller(HandleKey key, std::uint64_t inbox);
  Opened open_answerer(HandleKey key, std::uint64_t inbox);
  // Gives a forked child a handle to the same route, with no credit.
  void inherit(HandleKey key, PeerId child);
  // It is the same as its peer's death: an owner that means well has finished its channel before.
  void close(HandleKey key);
  void forget(PeerId peer);

  void send(HandleKey key, const SharedBundle& bundle);
  // Spends the credit of a send that cannot be kept, and tells its sender.
  void refuse_send(HandleKey key, std::string_view metadata, const Error& reason);
  void await_room(Call call, HandleId handle_id, bool wait);
  // With `most_attempts`, the one value is leased under the call's id.
  void receive(Call call, HandleId handle_id, std::uint64_t most, bool wait, std::uint32_t most_attempts = 0);
  // Does nothing if there is no such lease.
  void settle(HandleKey key, proto::RequestId lease, Outcome outcome);
  void withdraw(HandleKey caller, std::uint64_t call);
  // A client needs no credit to give values back, so this bounds it.
  void check_may_give_back(HandleKey key) const;
  // Never throws: if the handle or its queue has gone meanwhile, so do the values.
  void give_back(HandleKey key, std::span<const SharedBundle> bundles);
  void watch(HandleKey key);
  void cancel(Call call);
  // Gives credit to the senders that waited only for their own allowance, and recalls idle boards.
  void advance(Time now);

  // Returns the board's number.
  std::uint64_t open_lane(HandleKey key, base::SharedFd file);
  void seat_receiver(HandleKey key, BoardWish wish);
  void give_up_credit(HandleKey key, std::uint64_t board);
  Boards& boards() { return boards_; }
  [[nodiscard]] const Boards& boards() const { return boards_; }

  // With `if_open`, a channel that has been deleted is no error, and the end costs its finisher nothing.
  void finish(HandleKey key, bool if_open = false);
  // A topic loses its subscriptions, and keeps its publishers.
  void remove(RouteKind kind, const std::string& name);

  std::uint64_t depth(HandleKey key);
  [[nodiscard]] bool has_values(HandleKey key) const;
  // Whether a receive could take a request now, whose caller may have withdrawn it or have died.
  [[nodiscard]] bool may_have_requests(HandleKey key) const;
  [[nodiscard]] bool empty() const { return routes_.has_none_listed(); }
  [[nodiscard]] RouteListing listing() const { return {routes_, boards_}; }

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  // Throws unless the peer may open this handle.
  LimitCharge admit(HandleKey key);
  // A subscriber's queue must be its route's last.
  Handle& add_handle(HandleKey key, LimitCharge charge, std::shared_ptr<Route> route, Queue* queue);
  void make_caller(Handle& handle, std::uint64_t inbox);
  void set_capacity(Route& route, Capacity capacity);
  [[nodiscard]] std::shared_ptr<Route> inbox_at(std::uint64_t serial) const;
  [[nodiscard]] const Handle* find(HandleKey key) const;
  [[nodiscard]] Queue* find_queue(HandleKey key) const;
  Handle& handle_at(HandleKey key);
  Handle& sender_at(HandleKey key);
  Handle& receiver_at(HandleKey key);

  void end_waits(Handle& handle);
  // What a handle that closes leaves undone.
  void end_duties(Handle& handle);
  void settle(Route& route, Leases::Key key, Outcome outcome);
  void end(Route& route, ChannelState state);
  // Tells the receivers of a route that has ended, for whom no more can come.
  void tell_of_end(Route& route);
  void empty_out(Route& route);
  void end_subscriptions(Route& topic);

  BoardsChannel for_board(Route& route);
  void note_damaged_board(Route& route);
  void tell_callers_of_damage();
  // Of its route, or of that route's handles with this role.
  [[nodiscard]] static bool is_peers_last(const Handle& handle, std::optional<RouteRole> role = std::nullopt);
  // A seat lasts as long as its board, so a peer's last handle takes the board with it.
  void leave_board(const Handle& handle);

  void spend_credit(Handle& sender);
  void top_up(Handle& sender);
  void unblock_senders(Route& route);
  void cut_credit(Handle& sender);
  void cut_credit(Route& route);
  void cut_credit_on(const ClientLimit& overdrawn);
  void refuse_senders(Route& route, const std::function<bool(const Route::BlockedSender&)>& which,
                      const Error& reason);

  void restore_handle(Restorer& restorer, const records::Handle& saved, const std::shared_ptr<Route>& route);
  void restore_board(Restorer& restorer, const records::Board& saved, Route& route);

  struct State {
    std::map<HandleKey, Handle> handles;
    std::set<HandleKey> braked;
    std::vector<std::uint64_t> damaged_inboxes;  // Their callers may be waiting for an answer that is lost.
  };

  Accounts& accounts_;
  Outbox& outbox_;
  Recorder& recorder_;
  const Peers& peers_;
  Routes routes_;
  State state_;
  Boards boards_;
  Services services_;
};

}  // namespace tensorbus::core
