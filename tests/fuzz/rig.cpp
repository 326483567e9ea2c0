#include "tests/fuzz/rig.h"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>
#include <google/protobuf/io/coded_stream.h>

#include "daemon/journal/format.h"
#include "daemon/journal/version1.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"
#include "tests/fuzz/life.h"

namespace tensorbus::fuzz {
namespace {

using core::PeerId;
using proto::piece_bytes;
using wire::Request;

constexpr proto::DeviceId gpu{1, 1};
constexpr std::uint64_t segment_bytes = 4 * piece_bytes;

void require(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(promise);
}

// Both must be sorted.
template <typename Range>
void require_same(const Range& first, const Range& second, const char* promise) {
  std::vector<std::ranges::range_value_t<Range>> differences;
  std::ranges::set_symmetric_difference(first, second, std::back_inserter(differences));
  if (!differences.empty()) throw std::logic_error(fmt::format("{}, but for {}", promise, differences));
}

// The records of a snapshot, in an order that does not depend on hash tables. It names no field, so it misses
// none.
std::vector<std::string> sorted_records(std::string_view snapshot) {
  std::vector<std::string> records;
  std::map<std::uint64_t, int> places;
  for (std::string_view changes; journal::take_framed(snapshot, changes);) {
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const std::uint8_t*>(changes.data()),
                                                 static_cast<int>(changes.size()));
    while (const std::uint32_t tag = input.ReadTag()) {
      int size = 0;
      std::string record;
      require(input.ReadVarintSizeAsInt(&size) && input.ReadString(&record, size), "a snapshot can be read");
      // The steps of each queue, and the ends, have an order of their own.
      journal::Move move;
      const bool has_order =
          (tag / 8 == journal::Changes::kMovesFieldNumber && move.ParseFromString(record)) ||
          tag / 8 == journal::Changes::kEndsFieldNumber;
      records.push_back(fmt::format("{} {} {}", tag / 8, has_order ? ++places[move.queue()] : 0, record));
    }
  }
  std::ranges::sort(records);
  return records;
}

void check_journal(Life& life) {
  Life replayed;
  replayed.restore(journal::read_contents(life.journal()));
  require_same(sorted_records(replayed.save()), sorted_records(life.save()),
               "the journal comes to a fresh snapshot");
}

bool can_restore_from(const std::function<journal::Contents()>& read) {
  Life life;
  try {
    life.restore(read());
  } catch (const Error&) {
    return false;
  } catch (const proto::ProtocolError&) {
    return false;
  }
  life.resume();
  life.save();
  life.drop_everyone();
  return true;
}

class Play {
 public:
  explicit Play(std::string_view script) : script_(script) {}

  std::string run() {
    while (!script_.empty()) {
      Client& client = clients_.at(pick(clients_.size()));
      if (!is_connected(client)) connect(client);
      step(client);
      check_journal(*life_);
    }
    std::string journal = life_->journal();
    life_->drop_everyone();
    core::Registry& registry = life_->registry;
    for (const core::Names::Info& info : registry.names().list()) registry.names().remove(info.name);
    while (!registry.channels().empty()) {
      const core::Route& left = *registry.channels().listing().summaries().at(0).route;
      require(left.kind == RouteKind::channel, "only a channel outlasts its handles");
      registry.channels().remove(left.kind, std::string(left.name));
    }
    for (const proto::TicketToken token : tickets_) registry.tickets().revoke(token);
    require(registry.keeps_nothing() && registry.storages().count() + registry.segments().count() == 0,
            "nothing is left");
    for (const auto& [device, quota] : registry.segments().quotas())
      require(quota.used == 0, "all quota comes back");
    return journal;
  }

 private:
  struct Client {
    PeerId peer = 0;
    proto::SegmentId segment = 0;
    proto::SegmentId lent = 0;
    std::uint64_t inbox = 0;
    std::vector<proto::RequestId> leases{};
  };
  // Each client's handles to a service.
  static constexpr proto::HandleId worker = 1 << 20;
  static constexpr proto::HandleId answers = worker + 1;
  static constexpr proto::HandleId caller = worker + 2;

  std::uint64_t pick(std::uint64_t choices) {
    if (script_.empty()) return 0;
    const auto byte = static_cast<std::uint8_t>(script_.front());
    script_.remove_prefix(1);
    return byte % choices;
  }

  bool is_connected(const Client& client) { return life_->broker.sessions.find(client.peer) != nullptr; }
  bool toss() { return pick(2) == 1; }
  std::string name() { return toss() ? "a" : "b"; }

  // Does the same in both brokers, which must then have said the same.
  void in_both(const std::function<void(Life&)>& action) {
    action(*life_);
    action(*never_restarted_);
    require_same(life_->take_events(), never_restarted_->take_events(), "a restart changes no later event");
  }

  void let_pass(std::chrono::milliseconds time) {
    in_both([&](Life& life) { life.registry.advance(life.now += time); });
  }

  void notify(const Client& client, const Request& request, const base::SharedFd& descriptor = nullptr) {
    if (request.has_issue())
      tickets_.push_back({request.issue().token().high(), request.issue().token().low()});
    in_both([&](Life& life) {
      Request own = request;
      if (own.id() != 0) life.broker.sessions.find(client.peer)->begin_call(own.id());
      life.handle(client.peer, own, descriptor);
    });
  }

  void call(const Client& client, Request request, const base::SharedFd& descriptor = nullptr) {
    if (!is_connected(client)) return;
    request.set_id(++last_call_);
    notify(client, request, descriptor);
  }

  void connect(Client& client) {
    in_both([&](Life& life) { client.peer = life.connect(); });
    Request request;
    request.mutable_hello()->set_version(proto::protocol_version);
    request.mutable_hello()->set_features(proto::required_features);
    call(client, request);
    in_both([&](Life& life) {
      core::Segments& segments = life.registry.segments();
      client.segment = segments.add(client.peer, {std::make_shared<base::Fd>(), segment_bytes});
      segments.add_device(gpu, segment_bytes);
      client.lent =
          segments.add(client.peer, {nullptr, segment_bytes, proto::SegmentState::writable, gpu, "handle"});
    });
    request.mutable_reserve()->set_segment(client.segment);
    request.mutable_reserve()->set_count(1);
    call(client, request);
    for (const auto role : {wire::Open::CHANNEL, wire::Open::PUBLISHER, wire::Open::SUBSCRIBER})
      open(client, role, static_cast<unsigned>(role) + 1);
    open(client, wire::Open::WORKER, worker);
    open(client, wire::Open::INBOX, answers);
    client.inbox = journal::read_contents(life_->journal()).core.counters.last_serial;
    open(client, wire::Open::CALLER, caller);
  }

  void open(const Client& client, wire::Open::Role role, proto::HandleId handle) {
    Request request;
    request.mutable_open()->set_handle(handle);
    request.mutable_open()->set_role(role);
    request.mutable_open()->set_name(handle > 3 && handle < worker ? name() : "a");
    request.mutable_open()->set_inbox(client.inbox);
    if (handle <= 3 || toss()) request.mutable_open()->set_capacity(4);
    request.mutable_open()->set_drop_oldest(toss());
    if (handle > 3 && toss()) request.mutable_open()->set_rejoin(pick(4));
    call(client, request);
  }

  std::vector<proto::StorageSpec> held_by(const Client& client) {
    std::vector<proto::StorageSpec> held;
    std::ranges::copy_if(specs_, std::back_inserter(held), [&](const proto::StorageSpec& spec) {
      return life_->registry.storages().is_held_by(client.peer, spec.id);
    });
    return held;
  }

  proto::StorageSpec storage(const Client& client) {
    const std::vector<proto::StorageSpec> held = held_by(client);
    proto::StorageSpec spec{{1, specs_.size()}, static_cast<StorageKind>(pick(3)), 64};
    if (!held.empty() && toss()) {
      spec = held[pick(held.size())];
      if (spec.kind == StorageKind::meta) spec.bytes += pick(3);
      return spec;
    }
    if (spec.kind != StorageKind::meta) spec.offset = 64 * specs_.size();
    if (spec.kind == StorageKind::cpu) spec.segment = client.segment;
    if (spec.kind == StorageKind::cuda) std::tie(spec.segment, spec.device) = std::pair(client.lent, gpu);
    return specs_.emplace_back(spec);
  }

  void fill(wire::Bundle& bundle, const Client& client) {
    for (std::uint64_t left = pick(3); left > 0; --left)
      proto::append_storage(*bundle.mutable_storages(), storage(client));
    proto::append_record(*bundle.mutable_nodes(), wire::Node());
  }

  void fill(wire::Bundle& bundle, const Client& client, const proto::Envelope& envelope) {
    fill(bundle, client);
    bundle.set_metadata(envelope.with_text());
  }

  void step(Client& client) {
    const std::uint64_t choice = pick(48);
    if (choice >= 44) return use_a_lease(client, choice - 44);
    if (choice >= 32) return use_a_service(client, choice - 32);
    if (choice < 12) return use_a_queue(client, choice);
    if (choice < 24) return use_the_rest(client, choice - 12);
    Request request;
    switch (choice - 24) {
      case 0:
        return in_both([&](Life& life) { life.drop(client.peer); });
      case 1:
        return let_pass(std::chrono::milliseconds(20 * pick(256)));
      case 2:
      case 3:
        return restart();
      case 4:
        return in_both([&](Life& life) { life.stalled.insert(client.peer); });
      case 5:
        return in_both([&](Life& life) { life.stalled.clear(); });
      default: {
        const std::string_view raw = script_.substr(0, pick(128));
        if (!request.ParseFromArray(raw.data(), static_cast<int>(raw.size()))) return;
        script_.remove_prefix(raw.size());
        if (request.id() == 0) return notify(client, request);
        return call(
            client, request,
            request.has_add_segment() || request.has_attach()
                ? std::make_shared<base::Fd>(proto::create_segment_file(
                      segment_bytes, toss() ? proto::SegmentState::staged : proto::SegmentState::writable))
                : nullptr);
      }
    }
  }

  void use_a_queue(const Client& client, std::uint64_t choice) {
    Request request;
    const proto::HandleId sender = 1 + pick(2);
    const proto::HandleId receiver = 2 * sender - 1;
    if (choice < 4) {
      request.mutable_await_room()->set_handle(sender);
      request.mutable_await_room()->set_wait(toss());
      call(client, request);
      request.mutable_send()->set_handle(sender);
      fill(*request.mutable_send()->mutable_bundle(), client);
    } else if (choice < 7) {
      request.mutable_receive()->set_handle(receiver);
      request.mutable_receive()->set_most(1 + pick(3));
      request.mutable_receive()->set_wait(toss());
      return call(client, request);
    } else if (choice == 7) {
      request.mutable_give_back()->set_handle(receiver);
      fill(*request.mutable_give_back()->add_bundles(), client);
    } else if (choice == 8) {
      toss() ? request.set_watch(receiver) : request.set_cancel(last_call_ - pick(8));
    } else if (choice == 9) {
      return open(client, static_cast<wire::Open::Role>(pick(5)), 4 + last_call_);
    } else if (choice == 10) {
      toss() ? request.set_finish(1) : request.set_delete_channel(name());
      return call(client, request);
    } else {
      toss() ? request.set_close(1 + pick(3)) : proto::write_id(*request.mutable_see(), gpu);
    }
    notify(client, request);
  }

  void use_a_service(const Client& client, std::uint64_t choice) {
    Request request;
    const proto::CallKey some_call =
        calls_.empty() ? proto::CallKey()
                       : calls_[calls_.size() - 1 - pick(std::min<std::size_t>(calls_.size(), 4))];
    if (choice < 3) {
      request.mutable_await_room()->set_handle(caller);
      request.mutable_await_room()->set_wait(toss());
      call(client, request);
      request.mutable_send()->set_handle(caller);
      fill(*request.mutable_send()->mutable_bundle(), client,
           {calls_.emplace_back(proto::CallKey{client.inbox, last_call_})});
    } else if (choice < 7) {
      request.mutable_receive()->set_handle(choice < 6 ? worker : answers);
      request.mutable_receive()->set_most(1 + pick(3));
      request.mutable_receive()->set_wait(toss());
      return call(client, request);
    } else if (choice < 9) {
      request.mutable_send()->set_handle(worker);
      fill(*request.mutable_send()->mutable_bundle(), client,
           {some_call, static_cast<proto::Envelope::Kind>(1 + pick(5))});
    } else if (choice == 9) {
      request.mutable_withdraw()->set_handle(caller);
      request.mutable_withdraw()->set_call(some_call.number);
    } else if (choice == 10) {
      request.mutable_give_back()->set_handle(worker);
      fill(*request.mutable_give_back()->add_bundles(), client, {some_call});
    } else if (toss()) {
      request.set_close(worker + pick(3));
    } else {
      request.mutable_delete_route()->set_kind(1 + static_cast<std::uint32_t>(pick(2)));
      request.mutable_delete_route()->set_name("a");
      return call(client, request);
    }
    notify(client, request);
  }

  void use_a_lease(Client& client, std::uint64_t choice) {
    Request request;
    if (choice < 2 || client.leases.empty()) {
      request.mutable_lease()->set_handle(1);
      request.mutable_lease()->set_wait(toss());
      request.mutable_lease()->set_most_attempts(1 + static_cast<std::uint32_t>(pick(2)));
      call(client, request);
      return client.leases.push_back(last_call_);
    }
    request.mutable_settle()->set_handle(1);
    request.mutable_settle()->set_lease(client.leases[pick(client.leases.size())]);
    request.mutable_settle()->set_outcome(static_cast<wire::Settle::Outcome>(pick(3)));
    notify(client, request);
  }

  void use_the_rest(const Client& client, std::uint64_t choice) {
    Request request;
    if (choice < 2) {
      request.mutable_put()->set_name(name());
      request.mutable_put()->set_claim(toss() ? last_call_ - pick(4) : 0);
      if (pick(4) == 0) {
        request.mutable_put()->set_readonly(true);
        request.mutable_put()->set_evictable(true);
        request.mutable_put()->set_cache("/cache");
      }
      fill(*request.mutable_put()->mutable_bundle(), client);
    } else if (choice < 4) {
      request.mutable_get()->set_name(name());
      request.mutable_get()->set_wait(toss());
      request.mutable_get()->set_create(toss());
      if (toss()) request.mutable_get()->set_tag("new");
    } else if (choice == 4) {
      request.set_delete_name(name());
    } else if (choice == 5) {
      request.mutable_issue()->mutable_token()->set_low(pick(4));
      request.mutable_issue()->set_uses(1 + pick(2));
      toss() ? request.mutable_issue()->set_ttl_ms(1000) : request.mutable_issue()->set_linger_ms(1000);
      fill(*request.mutable_issue()->mutable_bundle(), client);
    } else if (choice == 6) {
      request.mutable_redeem()->set_low(pick(4));
    } else if (choice == 7) {
      proto::append_storage(*request.mutable_bind()->mutable_storages(), storage(client));
      request.mutable_bind()->add_device_high(0);
      request.mutable_bind()->add_device_low(0);
      proto::append_storage(*request.mutable_bind()->mutable_offers(), storage(client));
    } else if (choice == 8) {
      request.mutable_reserve()->set_segment(client.segment);
      request.mutable_reserve()->set_first(pick(4));
      request.mutable_reserve()->set_count(1);
    } else {
      const std::vector<proto::StorageSpec> held = held_by(client);
      if (held.empty()) return;
      const proto::StorageId id = held[pick(held.size())].id;
      request.mutable_release()->add_id_high(id.high);
      request.mutable_release()->add_id_low(id.low);
      request.mutable_release()->add_count(1);
      return notify(client, request);
    }
    call(client, request);
  }

  void restart() {
    // A restart ends the claims on meta storages, and gives a reservation that waits its time anew.
    if (life_->registry.bindings().next_deadline()) let_pass(std::chrono::seconds(400));
    while (life_->registry.segments().next_deadline()) let_pass(std::chrono::milliseconds(200));
    let_pass({});
    auto next = std::make_unique<Life>();
    next->now = life_->now;
    next->stalled = life_->stalled;
    next->restore(journal::read_contents(life_->journal()));
    // It also watches again each handle that was ever watched, as that handle's client may.
    for (const core::HandleKey& handle : next->restoration->restorer.watched)
      never_restarted_->registry.channels().watch(handle);
    next->resume();
    require(next->describe_all() == life_->describe_all(), "a restart changes nothing");
    life_ = std::move(next);
    never_restarted_->now = life_->now;
    let_pass({});
  }

  std::string_view script_;
  std::unique_ptr<Life> life_ = std::make_unique<Life>();
  std::unique_ptr<Life> never_restarted_ = std::make_unique<Life>();
  std::array<Client, 3> clients_{};
  std::vector<proto::StorageSpec> specs_;
  std::vector<proto::TicketToken> tickets_;
  std::vector<proto::CallKey> calls_;
  proto::RequestId last_call_ = 0;
};

}  // namespace

std::string play(std::string_view script) { return Play(script).run(); }

bool can_restore(std::string_view records) {
  return can_restore_from([&] { return journal::read_contents(records); });
}

bool can_restore_version1(std::string_view journal, bool is_upgrade) {
  return can_restore_from([&] {
    return journal::read_version1(journal, is_upgrade,
                                  [](const std::string& /*name*/) { return piece_bytes; });
  });
}

}  // namespace tensorbus::fuzz
