#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace tensorbus::testing {

// A registry that is too simple to be wrong. It counts nothing: it finds what is alive by looking everywhere.
struct NaiveRegistry {
  using Peer = std::uint64_t;
  using Storages = std::set<std::uint64_t>;

  struct Value {
    std::string serial;
    Storages storages;
  };
  struct Ticket {
    Value value;
    Peer issuer;
    int uses;
    int deadline;
  };

  static constexpr std::size_t subscriber_capacity = 2;
  static constexpr int linger = 2;

  void deliver(Peer peer, const Value& value) {
    holds[peer].insert(value.storages.begin(), value.storages.end());
    deliveries.emplace(peer, value.serial);
  }

  void settle() {
    for (; !channel.empty() && !receivers.empty(); channel.pop_front(), receivers.pop_front()) {
      deliver(receivers.front(), channel.front());
    }
    std::erase_if(getters, [&](const auto& getter) {
      if (names.contains(getter.second)) deliver(getter.first, names[getter.second]);
      return names.contains(getter.second);
    });
    for (auto& [peer, queue] : subscribers) {
      if (queue.size() > subscriber_capacity) queue.pop_front();
    }
    std::erase_if(tickets,
                  [&](const auto& entry) { return entry.second.uses == 0 || entry.second.deadline <= now; });
  }

  void cancel_waits(Peer peer) {
    std::erase(receivers, peer);
    getters.erase(peer);
  }

  void drop(Peer peer) {
    cancel_waits(peer);
    holds.erase(peer);
    subscribers.erase(peer);
    for (auto& [token, ticket] : tickets) {
      if (ticket.issuer == peer) ticket.deadline = std::min(ticket.deadline, now + linger);
    }
  }

  [[nodiscard]] Storages live() const {
    Storages all;
    const auto add = [&](const Value& value) { all.insert(value.storages.begin(), value.storages.end()); };
    for (const auto& [peer, held] : holds) all.insert(held.begin(), held.end());
    for (const auto& [name, value] : names) add(value);
    for (const auto& [token, ticket] : tickets) add(ticket.value);
    for (const auto& [peer, queue] : subscribers) std::ranges::for_each(queue, add);
    std::ranges::for_each(channel, add);
    return all;
  }

  int now = 0;
  std::map<Peer, std::multiset<std::uint64_t>> holds;
  std::map<std::string, Value> names;
  std::multimap<Peer, std::string> getters;
  std::deque<Value> channel;
  std::deque<Peer> receivers;
  std::map<Peer, std::deque<Value>> subscribers;
  std::map<std::uint64_t, Ticket> tickets;
  std::multiset<std::pair<Peer, std::string>> deliveries;
};

}  // namespace tensorbus::testing
