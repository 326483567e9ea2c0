#pragma once

#include <deque>
#include <map>

#include "daemon/core/route.h"

namespace tensorbus::core {

// All routes. A *listed* one is what its name opens. Any other is reached only by its handles, and goes with
// the last of them.
class Routes {
 public:
  Routes(Storages& storages, Outbox& outbox, Recorder& recorder)
      : storages_(storages), outbox_(outbox), recorder_(recorder) {}

  // The listed one, which it makes with this capacity if need be.
  std::shared_ptr<Route> named(RouteKind kind, const std::string& name, std::uint64_t capacity = 0);
  // A topic that has been deleted, or an inbox. It has no queue yet, and must get a handle.
  std::shared_ptr<Route> add_unlisted(RouteKind kind, const std::string& name);
  // Null unless a channel of this name, with this serial or a later one, has ended. It must get a handle.
  std::shared_ptr<Route> ended_since(std::uint64_t serial, const std::string& name, std::uint64_t capacity);
  Queue& add_queue(Route& route, Queue::Terms terms, std::uint64_t number = 0);

  // These two give null if there is none.
  [[nodiscard]] std::shared_ptr<Route> listed(RouteKind kind, const std::string& name) const;
  [[nodiscard]] std::shared_ptr<Route> unlisted(std::uint64_t serial) const;
  [[nodiscard]] bool has_none_listed() const { return state_.listed.empty(); }
  // The listed ones first, by kind and name.
  [[nodiscard]] std::vector<std::shared_ptr<Route>> all() const;
  [[nodiscard]] std::vector<std::shared_ptr<Route>> all_named(RouteKind kind, const std::string& name) const;

  void set_state(Route& route, ChannelState state) const;
  // From now on, its name opens a new one.
  void unlist(const std::shared_ptr<Route>& route);
  void drop_if_unused(const std::shared_ptr<Route>& route);
  void note_change(const Route& route) const { record(recorder_, route); }
  void note_tally(const Route& route) const { record_tally(recorder_, route); }

  // `reached` are those that have a handle.
  void save(Recorder& recorder, std::set<const Route*> reached) const;
  // Returns all that are listed or have a handle, by their numbers.
  std::map<std::uint64_t, std::shared_ptr<Route>> restore(Restorer& restorer);
  Queue& restore_queue(Restorer& restorer, Route& route, std::uint64_t number, SharedLimit subscriber);

 private:
  std::shared_ptr<Route> make(RouteKind kind, const std::string& name, std::uint64_t serial);
  std::uint64_t new_serial();
  void remember(const records::End& end);
  void record(Recorder& recorder, const Route& route) const;
  static void record_tally(Recorder& recorder, const Route& route);
  std::shared_ptr<Route> restore_route(Restorer& restorer, std::uint64_t number);

  struct State {
    std::map<std::pair<RouteKind, std::string>, std::shared_ptr<Route>> listed;
    std::map<std::uint64_t, std::shared_ptr<Route>> unlisted;  // By serial.
    std::deque<records::End> recent_ends;
    std::uint64_t last_serial = 0;
  };

  Storages& storages_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
