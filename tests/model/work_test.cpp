// Calls and leases in the real registry, against lists that are too simple to be wrong.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "daemon/core/registry.h"
#include "daemon/journal/gatherer.h"
#include "tests/model/recording_outbox.h"

namespace tensorbus::testing {
namespace {

using proto::CallKey;
using proto::Envelope;
using LeaseEnd = core::Channels::Outcome;

// An action, who takes it, and a number that it may use.
using WorkStep = std::tuple<std::uint8_t, std::uint8_t, std::uint8_t>;

// Each client is a caller, a worker and a taker of jobs. Each value has a storage that only the broker keeps.
class Workplace {
 public:
  Workplace() {
    for (Member& member : members_) join(member);
  }

  void apply(const WorkStep& step) {
    const auto [action, who, number] = step;
    using Action = void (Workplace::*)(Member&, std::size_t);
    static constexpr auto actions = std::to_array<Action>(
        {&Workplace::call, &Workplace::call, &Workplace::take, &Workplace::take, &Workplace::answer,
         &Workplace::answer, &Workplace::give_back, &Workplace::withdraw, &Workplace::read_inbox,
         &Workplace::add_job, &Workplace::lease, &Workplace::lease, &Workplace::settle, &Workplace::die});
    const Action chosen = actions[action % actions.size()];
    (this->*chosen)(members_[who % members_.size()], number);

    std::size_t values = requests_.size() + jobs_.size() + failed_jobs_;
    for (const Member& member : members_) {
      values += member.leases.size() +
                static_cast<std::size_t>(std::ranges::count_if(member.inbox, [](const auto& entry) {
                  return entry.second != Envelope::Kind::worker_lost;
                }));
      for (const CallKey call : member.in_hand)
        RC_ASSERT(outbox_.cancellations.count({member.peer, call}) == (wanted_.contains(call) ? 0U : 1U));
    }
    RC_ASSERT(real_.storages().count() == values);
    RC_ASSERT(outbox_.failed_jobs == failed_jobs_);
  }

  void end_everything() {
    for (Member& member : members_) read_inbox(member, 0);
    for (const Member& member : members_) real_.drop(member.peer, {});
    for (const auto& left : real_.channels().listing().summaries()) {
      RC_ASSERT(left.route->kind == RouteKind::channel);
      real_.channels().remove(RouteKind::channel, std::string(left.route->name));
    }
    RC_ASSERT(real_.keeps_nothing() && real_.storages().count() == 0U);
  }

 private:
  enum Handles : std::uint8_t { worker = 1, inbox, caller, jobs };
  static constexpr std::uint32_t most_attempts = 2;

  struct Job {
    std::string nodes;
    std::uint32_t failures = 0;
  };
  struct Member {
    core::PeerId peer = 0;
    std::uint64_t inbox_serial = 0;
    std::vector<std::pair<CallKey, Envelope::Kind>> inbox{};
    std::vector<CallKey> in_hand{};
    std::vector<std::pair<proto::RequestId, Job>> leases{};
  };

  core::Channels& channels() { return real_.channels(); }

  void join(Member& member) {
    member = {++last_number_};
    real_.peers().introduce({member.peer, "client"});
    channels().open_worker({member.peer, worker}, "s", 1000);
    member.inbox_serial = channels().open_inbox({member.peer, inbox}, "s").serial;
    channels().open_caller({member.peer, caller}, member.inbox_serial);
    channels().open_channel({member.peer, jobs}, "jobs", 1000);
  }

  core::SharedBundle make_value(const Member& member, std::string metadata = {}) {
    const proto::StorageSpec spec{{0, ++last_number_}, StorageKind::meta, 1};
    auto bundle = std::make_shared<core::Bundle>(core::Bundle{
        {real_.storages().admit(member.peer, spec)}, "", std::to_string(last_number_), std::move(metadata)});
    real_.storages().release(member.peer, spec.id, 1);
    return bundle;
  }

  std::vector<RecordingOutbox::Arrival> receive(const Member& member, proto::HandleId handle,
                                                std::uint64_t most, std::uint32_t attempts = 0) {
    channels().receive({member.peer, ++last_number_}, handle, most, false, attempts);
    for (const proto::StorageSpec& spec : std::exchange(outbox_.arrived_storages, {}))
      real_.storages().release(member.peer, spec.id, 1);
    return std::exchange(outbox_.arrivals, {});
  }

  template <typename Item>
  static Item remove_one(std::vector<Item>& items, std::size_t number) {
    const auto chosen = items.begin() + static_cast<std::ptrdiff_t>(number % items.size());
    Item item = *chosen;
    items.erase(chosen);
    return item;
  }

  void tell_caller(CallKey call, Envelope::Kind kind) {
    if (wanted_.contains(call))
      std::ranges::find(members_, call.inbox, &Member::inbox_serial)->inbox.emplace_back(call, kind);
  }

  void call(Member& member, std::size_t /*number*/) {
    const CallKey key{member.inbox_serial, ++last_number_};
    channels().send({member.peer, caller}, make_value(member, Envelope{key}.with_text()));
    requests_.push_back(key);
    wanted_.insert(key);
  }

  void take(Member& member, std::size_t number) {
    const std::size_t most = 1 + number % 3;
    const auto arrivals = receive(member, worker, most);
    RC_ASSERT(arrivals.size() == std::min(most, requests_.size()));
    for (const RecordingOutbox::Arrival& request : arrivals) {
      RC_ASSERT(Envelope::of(request.metadata).value().call == requests_.front());
      member.in_hand.push_back(requests_.front());
      requests_.pop_front();
    }
  }

  void answer(Member& member, std::size_t number) {
    if (member.in_hand.empty()) return;
    const Envelope envelope{remove_one(member.in_hand, number), static_cast<Envelope::Kind>(1 + number % 4)};
    channels().send({member.peer, worker}, make_value(member, envelope.with_text()));
    tell_caller(envelope.call, envelope.kind);
    if (!envelope.ends_call()) return member.in_hand.push_back(envelope.call);
    // A second answer goes nowhere.
    channels().send({member.peer, worker}, make_value(member, envelope.with_text()));
  }

  void give_back(Member& member, std::size_t number) {
    if (member.in_hand.empty()) return;
    const CallKey key = remove_one(member.in_hand, number);
    channels().give_back({member.peer, worker}, std::array{make_value(member, Envelope{key}.with_text())});
    if (wanted_.contains(key)) requests_.push_front(key);
  }

  void forget(Member& member, CallKey key) {
    wanted_.erase(key);
    std::erase(requests_, key);
    std::erase_if(member.inbox, [&](const auto& entry) { return entry.first == key; });
  }

  [[nodiscard]] std::vector<CallKey> calls_of(const Member& member) const {
    return {wanted_.lower_bound({member.inbox_serial, 0}), wanted_.lower_bound({member.inbox_serial + 1, 0})};
  }

  void withdraw(Member& member, std::size_t number) {
    std::vector<CallKey> calls = calls_of(member);
    if (calls.empty()) return;
    const CallKey key = remove_one(calls, number);
    channels().withdraw({member.peer, caller}, key.number);
    forget(member, key);
  }

  void read_inbox(Member& member, std::size_t /*number*/) {
    decltype(member.inbox) answers;
    for (const RecordingOutbox::Arrival& arrival : receive(member, inbox, 1000)) {
      const Envelope envelope = Envelope::of(arrival.metadata).value();
      answers.emplace_back(envelope.call, envelope.kind);
      RC_ASSERT(!ended_.contains(envelope.call));
      if (envelope.ends_call()) ended_.insert(envelope.call);
    }
    RC_ASSERT(answers == std::exchange(member.inbox, {}));
  }

  void add_job(Member& member, std::size_t /*number*/) {
    const core::SharedBundle job = make_value(member);
    channels().send({member.peer, jobs}, job);
    jobs_.push_back({job->nodes});
  }

  void lease(Member& member, std::size_t /*number*/) {
    const auto arrivals = receive(member, jobs, 1, most_attempts);
    RC_ASSERT(arrivals.empty() == jobs_.empty());
    if (jobs_.empty()) return;
    RC_ASSERT(arrivals.front().nodes == jobs_.front().nodes &&
              arrivals.front().attempt == jobs_.front().failures + 1);
    member.leases.emplace_back(last_number_, jobs_.front());
    jobs_.pop_front();
  }

  void end_lease(Job job, LeaseEnd outcome) {
    if (outcome == LeaseEnd::failed && ++job.failures == most_attempts) {
      ++failed_jobs_;
    } else if (outcome != LeaseEnd::done) {
      jobs_.push_front(job);
    }
  }

  void settle(Member& member, std::size_t number) {
    if (member.leases.empty()) return;
    const auto [id, job] = remove_one(member.leases, number);
    channels().settle({member.peer, jobs}, id, static_cast<LeaseEnd>(number % 3));
    end_lease(job, static_cast<LeaseEnd>(number % 3));
  }

  void die(Member& member, std::size_t /*number*/) {
    real_.drop(member.peer, {});
    for (const CallKey key : calls_of(member)) forget(member, key);
    std::ranges::sort(member.in_hand);
    for (const CallKey key : member.in_hand) tell_caller(key, Envelope::Kind::worker_lost);
    for (const auto& [id, job] : member.leases | std::views::reverse) end_lease(job, LeaseEnd::failed);
    join(member);
  }

  RecordingOutbox outbox_;
  journal::Gatherer recorder_;
  core::Registry real_{{.host_bytes = std::uint64_t{1} << 40}, {}, outbox_, recorder_};
  std::array<Member, 3> members_;
  std::uint64_t last_number_ = 0;
  std::deque<CallKey> requests_;
  std::set<CallKey> wanted_;
  std::set<CallKey> ended_;
  std::deque<Job> jobs_;
  std::size_t failed_jobs_ = 0;
};

RC_GTEST_PROP(Work, OnAnyHistoryEachCallEndsOnceAndNoJobIsLostOrRepeated, ()) {
  const auto any_step = rc::gen::resize(100, rc::gen::arbitrary<WorkStep>());
  Workplace workplace;
  for (const WorkStep& step : *rc::gen::scale(2.0, rc::gen::container<std::vector<WorkStep>>(any_step)))
    workplace.apply(step);
  workplace.end_everything();
}

}  // namespace
}  // namespace tensorbus::testing
