#include "daemon/core/registry.h"

#include <array>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "daemon/journal/gatherer.h"
#include "tests/model/naive_registry.h"
#include "tests/model/recording_outbox.h"

namespace tensorbus::testing {
namespace {

using core::PeerId;
using proto::piece_bytes;

// An action, who takes it, and a number that it may use.
using Step = std::tuple<std::uint8_t, std::uint8_t, std::uint8_t>;

constexpr proto::HandleId channel = 1;
constexpr proto::HandleId publisher = 2;
constexpr proto::HandleId subscriber = 3;
constexpr std::uint64_t capacity = 3;

// Takes each step in the real registry and in the naive one.
class Twins {
 public:
  Twins() {
    for (Client& client : clients_) connect(client);
  }

  void apply(const Step& step) {
    const auto [action, who, number] = step;
    using Action = void (Twins::*)(Client&, std::size_t);
    static constexpr auto actions = std::to_array<Action>(
        {&Twins::create, &Twins::create, &Twins::release, &Twins::release, &Twins::put, &Twins::get,
         &Twins::remove, &Twins::send, &Twins::receive, &Twins::cancel, &Twins::subscribe_or_take,
         &Twins::publish, &Twins::issue, &Twins::redeem, &Twins::fork, &Twins::die, &Twins::let_time_pass});
    const Action chosen = actions[action % actions.size()];
    (this->*chosen)(clients_[who % clients_.size()], number);
    real_.advance(now());
    naive_.settle();
  }

  void compare() {
    const NaiveRegistry::Storages live = naive_.live();
    std::uint64_t live_bytes = 0;
    std::set<RecordingOutbox::Block> needed;
    for (const auto& [number, spec] : specs_) {
      if (live.contains(number)) live_bytes += spec.real_bytes();
      if (spec.real_bytes() == 0) continue;
      if (live.contains(number) || has_owner(spec.segment)) {
        RC_ASSERT(outbox_.frees.count(number) == (live.contains(number) ? 0U : 1U));
        RecordingOutbox::insert_blocks(needed, spec.segment, spec.offset, spec.bytes);
      }
    }
    RC_ASSERT(real_.storages().count() == live.size());
    RC_ASSERT(real_.storages().usage(proto::host).live_bytes == live_bytes);
    const auto is_orphan = [this](const RecordingOutbox::Block& block) { return !has_owner(block.first); };
    RC_ASSERT(std::ranges::includes(outbox_.backed, needed));
    RC_ASSERT(std::ranges::count_if(outbox_.backed, is_orphan) <=
              2 * std::ranges::count_if(needed, is_orphan));
    RC_ASSERT(real_.segments().quota().used == outbox_.backed.size() * RecordingOutbox::block_bytes);
    RC_ASSERT(outbox_.deliveries == naive_.deliveries);
    RC_ASSERT(real_.names().count() == naive_.names.size());
    RC_ASSERT(real_.tickets().count() == naive_.tickets.size());
    RC_ASSERT(outbox_.unmappable_deliveries + outbox_.repeated_descriptors == 0);
  }

  void end_everything() {
    for (const Client& client : clients_) real_.drop(client.peer, now());
    for (const auto& [name, value] : naive_.names) real_.names().remove(name);
    if (!naive_.channel.empty()) real_.channels().remove(RouteKind::channel, "channel");
    real_.advance(now() + std::chrono::seconds(NaiveRegistry::linger));
    RC_ASSERT(real_.keeps_nothing() && outbox_.backed.empty());
    RC_ASSERT(real_.storages().count() + real_.segments().count() + real_.segments().quota().used == 0U);
    for (const core::Call& call : calls_) RC_ASSERT(outbox_.outcomes.count(call) == 1U);
  }

 private:
  struct Client {
    PeerId peer = 0;
    proto::SegmentId segment = 0;
    std::uint64_t used_bytes = 0;
  };

  [[nodiscard]] bool has_owner(proto::SegmentId segment) const {
    return std::ranges::find(clients_, segment, &Client::segment) != clients_.end();
  }
  [[nodiscard]] core::Time now() const { return core::Time(std::chrono::seconds(naive_.now)); }
  core::Call call(const Client& client) {
    return calls_.emplace_back(core::Call{client.peer, calls_.size() + 1});
  }
  static std::string name_for(std::size_t number) { return std::to_string(number % 3); }

  Client new_client() {
    const auto file = std::make_shared<base::Fd>();
    const PeerId peer = ++last_peer_;
    const proto::SegmentId segment = real_.segments().add(peer, {file, std::uint64_t{1} << 40});
    outbox_.segment_of[file] = segment;
    outbox_.shared.emplace(peer, segment);
    return {peer, segment};
  }

  void connect(Client& client) {
    client = new_client();
    real_.peers().introduce({client.peer, "client"});
    real_.channels().open_channel({client.peer, channel}, "channel", capacity);
    real_.channels().open_publisher({client.peer, publisher}, "topic");
  }

  // Some of the client's storages, picked by the bits of the number.
  std::pair<NaiveRegistry::Value, core::SharedBundle> make_value(const Client& client, std::size_t bits) {
    NaiveRegistry::Value value{std::to_string(++last_serial_), {}};
    std::vector<proto::StorageSpec> specs;
    std::size_t bit = 0;
    for (const std::uint64_t storage : naive_.holds[client.peer]) {
      const bool picked = (bits >> (bit++ % 8)) % 2 == 1;
      if (picked && value.storages.insert(storage).second) specs.push_back(specs_.at(storage));
    }
    return {value, std::make_shared<core::Bundle>(
                       core::Bundle{real_.storages().admit(client.peer, specs), "", value.serial, ""})};
  }

  void create(Client& client, std::size_t number) {
    const std::uint64_t id = specs_.size();
    proto::StorageSpec spec{{0, id}, StorageKind::meta, (number % 7 + 1) * piece_bytes / 4};
    if (number % 5 != 0) {
      spec = {spec.id, StorageKind::cpu, spec.bytes, client.segment, client.used_bytes};
      client.used_bytes += spec.bytes;
      const auto pieces = proto::Pieces::covering(spec.offset, spec.bytes);
      real_.segments().reserve(call(client), client.segment, pieces, now());
      RecordingOutbox::insert_blocks(outbox_.backed, client.segment, pieces.offset(), pieces.bytes());
    }
    real_.storages().admit(client.peer, {&specs_.emplace(id, spec).first->second, 1});
    naive_.holds[client.peer].insert(id);
  }

  void release(Client& client, std::size_t number) {
    auto& holds = naive_.holds[client.peer];
    if (holds.empty()) return;
    const auto hold = std::next(holds.begin(), static_cast<std::ptrdiff_t>(number % holds.size()));
    real_.storages().release(client.peer, {0, *hold}, 1);
    holds.erase(hold);
  }

  void put(Client& client, std::size_t number) {
    auto [value, bundle] = make_value(client, number);
    real_.names().put(call(client), name_for(number), {std::move(bundle), false, std::nullopt}, {}, {});
    naive_.names[name_for(number)] = value;
  }

  void get(Client& client, std::size_t number) {
    const bool wait = number % 2 == 0;
    real_.names().get(call(client), name_for(number), {.tag = std::nullopt, .wait = wait}, {});
    if (wait || naive_.names.contains(name_for(number)))
      naive_.getters.emplace(client.peer, name_for(number));
  }

  void remove(Client& /*client*/, std::size_t number) {
    if (naive_.names.erase(name_for(number)) == 1) return real_.names().remove(name_for(number));
    RC_ASSERT_THROWS_AS(real_.names().remove(name_for(number)), Error);
  }

  bool has_room(const Client& client, proto::HandleId handle) {
    const core::Call asked = call(client);
    real_.channels().await_room(asked, handle, false);
    return outbox_.outcomes.find(asked)->second;
  }

  void send(Client& client, std::size_t number) {
    if (!has_room(client, channel)) {
      RC_ASSERT(naive_.channel.size() >= capacity);
      return;
    }
    const auto [value, bundle] = make_value(client, number);
    real_.channels().send({client.peer, channel}, bundle);
    naive_.channel.push_back(value);
    RC_ASSERT(naive_.channel.size() <= capacity * clients_.size());
  }

  void receive(Client& client, std::size_t number) {
    const bool wait = number % 2 == 0;
    real_.channels().receive(call(client), channel, 1, wait);
    if (wait || !naive_.channel.empty()) naive_.receivers.push_back(client.peer);
  }

  void cancel(Client& client, std::size_t /*number*/) {
    for (const core::Call& made : calls_) {
      if (made.peer == client.peer) real_.cancel(made);
    }
    naive_.cancel_waits(client.peer);
  }

  void subscribe_or_take(Client& client, std::size_t /*number*/) {
    const auto [entry, is_new] = naive_.subscribers.try_emplace(client.peer);
    if (is_new)
      return real_.channels().subscribe({client.peer, subscriber}, "topic",
                                        NaiveRegistry::subscriber_capacity, true);
    real_.channels().receive(call(client), subscriber, 10, false);
    for (const auto& value : std::exchange(entry->second, {})) naive_.deliver(client.peer, value);
  }

  void publish(Client& client, std::size_t number) {
    RC_ASSERT(has_room(client, publisher));
    const auto [value, bundle] = make_value(client, number);
    real_.channels().send({client.peer, publisher}, bundle);
    for (auto& [peer, queue] : naive_.subscribers) queue.push_back(value);
  }

  void issue(Client& client, std::size_t number) {
    auto [value, bundle] = make_value(client, number);
    const std::chrono::seconds ttl(1 + number % 5);
    const core::Tickets::Terms terms{1 + number % 2, ttl, std::chrono::seconds(NaiveRegistry::linger)};
    real_.tickets().issue(client.peer, {0, last_serial_}, std::move(bundle), terms, now());
    naive_.tickets[last_serial_] = {value, client.peer, static_cast<int>(terms.uses),
                                    naive_.now + static_cast<int>(ttl.count())};
  }

  void redeem(Client& client, std::size_t number) {
    if (naive_.tickets.empty()) return;
    auto& [token, ticket] =
        *std::next(naive_.tickets.begin(), static_cast<std::ptrdiff_t>(number % naive_.tickets.size()));
    real_.tickets().redeem(call(client), {0, token});
    naive_.deliver(client.peer, ticket.value);
    --ticket.uses;
  }

  // The child takes the place of one of the clients, which may be its parent.
  void fork(Client& parent, std::size_t number) {
    const auto [value, bundle] = make_value(parent, 0xFF);
    const Client child = new_client();
    real_.fork(parent.peer, child.peer, bundle->holds, std::array{channel, publisher});
    naive_.holds[child.peer].insert(value.storages.begin(), value.storages.end());
    drop(std::exchange(clients_[number % clients_.size()], child));
  }

  void drop(const Client& client) {
    real_.drop(client.peer, now());
    naive_.drop(client.peer);
  }

  void die(Client& client, std::size_t /*number*/) {
    drop(client);
    connect(client);
  }

  void let_time_pass(Client& /*client*/, std::size_t /*number*/) { ++naive_.now; }

  RecordingOutbox outbox_;
  journal::Gatherer recorder_;
  core::Registry real_{{.host_bytes = std::uint64_t{1} << 40}, {}, outbox_, recorder_};
  NaiveRegistry naive_;
  std::array<Client, 3> clients_;
  std::map<std::uint64_t, proto::StorageSpec> specs_;
  std::vector<core::Call> calls_;
  PeerId last_peer_ = 0;
  std::uint64_t last_serial_ = 0;
};

RC_GTEST_PROP(Registry, AgreesWithARecountOnAnyHistory, ()) {
  const auto any_step = rc::gen::resize(100, rc::gen::arbitrary<Step>());
  Twins twins;
  for (const Step& step : *rc::gen::scale(2.0, rc::gen::container<std::vector<Step>>(any_step))) {
    twins.apply(step);
    twins.compare();
  }
  twins.end_everything();
}

}  // namespace
}  // namespace tensorbus::testing
