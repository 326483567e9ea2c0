#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/boards.h"

namespace tensorbus::core {

// The numbers are part of the journal.
enum class ChannelState : std::uint8_t { open, finished, end_seen, deleted };

// Channels and topics. Both are routes that put each value into all their queues: a channel has one queue,
// which its handles share, and a topic has one for each subscriber.
//
// A send is not answered, so a handle needs credit for it. Credit is counted against the queues alone, never
// against other handles' credit: that makes the capacity exact for one sender, and a stopped sender harmless.
class Channels {
 public:
  Channels(Storages& storages, Accounts& accounts, Outbox& outbox, Recorder& recorder)
      : storages_(storages), accounts_(accounts), outbox_(outbox), recorder_(recorder) {}

  struct Opened {
    std::uint64_t capacity;
    std::uint64_t serial;
  };

  struct Info {
    std::string_view name;
    bool is_topic;
    std::uint64_t serial;
    std::uint64_t depth;  // This and the capacity are those of a topic's deepest queue.
    std::uint64_t capacity;
    std::uint64_t handles;
    std::uint64_t sent;
    std::uint64_t dropped;
  };

  // With the serial of an earlier handle's channel, this handle finds any end that the earlier one would
  // have.
  Opened open_channel(HandleKey key, const std::string& name, std::optional<std::uint64_t> capacity,
                      std::optional<std::uint64_t> rejoin = std::nullopt);
  void open_publisher(HandleKey key, const std::string& topic);
  void subscribe(HandleKey key, const std::string& topic, std::uint64_t capacity, bool drop_oldest);
  // Gives a forked child the same channel or publisher, with no credit.
  void inherit(HandleKey key, PeerId child);
  void close(HandleKey key);
  void forget(PeerId peer);

  void send(HandleKey key, const SharedBundle& bundle);
  // Spends the credit of a send that cannot be kept, and tells its sender.
  void refuse_send(HandleKey key, const Error& reason);
  void await_room(Call call, HandleId handle_id, bool wait);
  void receive(Call call, HandleId handle_id, std::uint64_t most, bool wait);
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

  void finish(HandleKey key);
  void remove(const std::string& name);

  [[nodiscard]] bool has_values(HandleKey key) const;
  [[nodiscard]] bool empty() const { return state_.routes.empty(); }
  [[nodiscard]] std::vector<Info> list() const;
  void visit(const BundleVisitor& visitor) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  enum class Kind : std::uint8_t { channel, topic };
  struct Handle;

  struct ChannelEnd {
    std::string name;
    std::uint64_t serial;
    ChannelState state;
  };
  struct BlockedSender {
    Call call;
    Handle* handle;
  };
  struct Route {
    Kind kind;
    std::string name;
    std::uint64_t serial;
    std::uint64_t number;  // The journal's name for it.
    ChannelState state = ChannelState::open;
    std::list<Queue> queues{};
    std::set<Handle*> senders{};  // All handles but the subscribers.
    std::list<BlockedSender> blocked{};
    std::uint64_t sent = 0;
    std::uint64_t dropped = 0;
    LimitCharge end_charge{};
    // From a damaged board, or from a journal of version 1, which kept no queued values through a crash.
    bool has_untold_loss = false;
    bool had_damaged_board = false;

    [[nodiscard]] std::size_t handle_count() const {
      return senders.size() + (kind == Kind::topic ? queues.size() : 0);
    }
    [[nodiscard]] std::string describe() const;
    [[nodiscard]] Error ended() const;
    [[nodiscard]] Error loss() const;
  };
  struct Handle {
    HandleKey key;
    std::shared_ptr<Route> route;
    Queue* queue = nullptr;  // Null for a publisher.
    LimitCharge charge{};
    SharedLimit queued{};
    std::uint64_t sent = 0;
    std::uint64_t limit = 0;
    std::uint64_t highest_limit = 0;  // Sends may be on their way when a limit is lowered.
    bool watched = false;
    std::list<Queue>::iterator own_queue{};  // A subscriber's.

    [[nodiscard]] bool is_subscriber() const { return route->kind == Kind::topic && queue != nullptr; }
    [[nodiscard]] std::uint64_t credit() const { return limit - std::min(limit, sent); }
    // How many more values it may add.
    [[nodiscard]] std::uint64_t window() const;
    [[nodiscard]] const ClientLimit* brake() const;
  };

  // `capacity` is for a new channel.
  std::shared_ptr<Route> route_named(Kind kind, const std::string& name, std::uint64_t capacity = 0);
  std::shared_ptr<Route> make_route(Kind kind, const std::string& name, std::uint64_t serial,
                                    std::uint64_t capacity);
  [[nodiscard]] bool is_listed(const Route& route) const;
  // Null unless such a channel has ended and gone. The result is not in state_.routes.
  std::shared_ptr<Route> ended_since(std::uint64_t serial, const std::string& name, std::uint64_t capacity);
  // Throws unless the peer may open this handle.
  LimitCharge admit(HandleKey key);
  // A subscriber's queue must be its route's last.
  Handle& add_handle(HandleKey key, LimitCharge charge, std::shared_ptr<Route> route, Queue* queue);
  [[nodiscard]] Queue* find_queue(HandleKey key) const;
  Handle& handle_at(HandleKey key);
  Handle& sender_at(HandleKey key);
  Handle& receiver_at(HandleKey key);

  BoardsChannel for_board(Route& route);
  void note_damaged_board(Route& route);
  // A seat lasts as long as its board, so a peer's last handle takes the board with it.
  void leave_board(const Handle& handle);

  void spend_credit(Handle& sender);
  void top_up(Handle& sender);
  void unblock_senders(Route& route);
  void cut_credit(Handle& sender);
  void cut_credit(Route& route);
  void cut_credit_on(const ClientLimit& overdrawn);
  void refuse_senders(Route& route, const std::function<bool(const BlockedSender&)>& which,
                      const Error& reason);
  void end(Route& route, ChannelState state);
  void set_state(Route& route, ChannelState state);
  void drop_if_unused(const Route& route);
  void drop(const Route& route);
  void remember(const ChannelEnd& end);

  void record(Recorder& recorder, const Route& route) const;
  static void record_tally(Recorder& recorder, const Route& route);
  static void record(Recorder& recorder, const Handle& handle, bool is_open = true);
  static void record(Recorder& recorder, const ChannelEnd& end);
  std::shared_ptr<Route> restore_route(Restorer& restorer, std::uint64_t number);
  Queue& restore_queue(Restorer& restorer, Route& route, std::uint64_t number, SharedLimit subscriber);
  void restore_handle(Restorer& restorer, const records::Handle& saved, const std::shared_ptr<Route>& route);
  void restore_board(Restorer& restorer, const records::Board& saved, Route& route);

  struct State {
    std::map<std::pair<Kind, std::string>, std::shared_ptr<Route>> routes;
    std::map<HandleKey, Handle> handles;
    std::set<HandleKey> braked;
    std::deque<ChannelEnd> recent_ends;
    std::uint64_t last_serial = 0;
  };

  Storages& storages_;
  Accounts& accounts_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
  Boards boards_{{storages_, accounts_, outbox_, recorder_}};
};

}  // namespace tensorbus::core
