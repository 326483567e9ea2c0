#include "daemon/core/queue.h"

#include <algorithm>
#include <ranges>

#include "daemon/core/restorer.h"

namespace tensorbus::core {
namespace {

using records::Move;

}  // namespace

Queue::Queue(std::uint64_t number, Terms terms, Storages& storages, Outbox& outbox, Recorder& recorder)
    : number_(number),
      observer_(terms.observer),
      storages_(storages),
      outbox_(outbox),
      recorder_(recorder),
      state_{terms.capacity, terms.drops_oldest, std::move(terms.subscriber)} {
  record_terms(recorder_);
}

std::uint64_t Queue::push(SharedBundle bundle, const SharedLimit& sender) {
  // Any number of publishers may have values on their way to one subscriber. Each pays for its own from here
  // on, so that one which ignores its credit can be told from the others.
  LimitCharge charge(payer(sender)->is_overdrawn() ? sender : payer(sender), bundle->weight());
  put(Move::push_back, {std::move(bundle), std::move(charge)});
  const std::uint64_t before = state_.dropped;
  for (; state_.drops_oldest && state_.values.size() > (state_.subscriber->is_spent() ? 1 : state_.capacity);
       ++state_.dropped)
    pop(Move::drop);
  serve();
  return state_.dropped - before;
}

void Queue::push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender) {
  for (const SharedBundle& bundle : std::views::reverse(bundles))
    put(Move::push_front, {bundle, {payer(sender), bundle->weight()}});
  serve();
}

void Queue::push_back(Entry value) {
  put(Move::push_back, std::move(value));
  serve();
}

void Queue::push_front(Entry value) {
  put(Move::push_front, std::move(value));
  serve();
}

void Queue::put(Move::Kind where, Entry value) {
  const Entry& added = where == Move::push_back ? state_.values.emplace_back(std::move(value))
                                                : state_.values.emplace_front(std::move(value));
  record(recorder_, where, &added);
  if (observer_ != nullptr) observer_->on_enter(*added.bundle);
}

Queue::Entry Queue::pop(Move::Kind how) {
  Entry value = std::move(state_.values.front());
  state_.values.pop_front();
  record(recorder_, how);
  if (observer_ != nullptr) observer_->on_leave(*value.bundle);
  return value;
}

std::size_t Queue::erase_if(const std::function<bool(const Bundle&)>& which) {
  std::uint64_t place = 0;
  return std::erase_if(state_.values, [&](const Entry& value) {
    if (!which(*value.bundle)) {
      ++place;
      return false;
    }
    recorder_.add(Move{.queue = number_, .kind = Move::erase, .place = place});
    if (observer_ != nullptr) observer_->on_leave(*value.bundle);
    return true;
  });
}

void Queue::clear() {
  for (const Entry& value : std::exchange(state_.values, {})) {
    if (observer_ != nullptr) observer_->on_leave(*value.bundle);
  }
  record(recorder_, Move::clear);
}

void Queue::set_capacity(std::uint64_t capacity) {
  state_.capacity = capacity;
  record_terms(recorder_);
}

void Queue::receive(const Receiver& receiver) {
  state_.receivers.push_back(receiver);
  serve();
}

void Queue::serve() {
  for (; !state_.values.empty() && !state_.receivers.empty(); state_.receivers.pop_front()) {
    const Receiver& receiver = state_.receivers.front();
    if (!receiver.on_any_device &&
        storages_.refuse_unless_taken(receiver.call, *state_.values.front().bundle))
      continue;
    std::vector<SharedBundle> batch;
    std::size_t bytes = 0;
    while (!state_.values.empty() && batch.size() < receiver.most) {
      const SharedBundle& next = state_.values.front().bundle;
      bytes += next->encoded_bytes();
      if (!batch.empty() &&
          (bytes > proto::most_batch_bytes || !storages_.can_take(receiver.call.peer, *next)))
        break;
      batch.push_back(next);
      Entry value = pop(Move::take);
      if (observer_ != nullptr) observer_->on_delivery(receiver, std::move(value));
    }
    // A leased value comes back by its lease.
    const bool is_leased = receiver.most_attempts > 0;
    storages_.deliver(receiver.call, {.bundles = batch,
                                      .number = state_.dropped,
                                      .source = is_leased ? 0 : receiver.handle,
                                      .attempt = is_leased ? batch.front()->failed_attempts + 1 : 0});
  }
  if (!state_.values.empty()) wake_watchers();
}

void Queue::dismiss(Call call) {
  const auto is_dismissed = [&](const Receiver& receiver) { return receiver.call == call; };
  if (std::erase_if(state_.receivers, is_dismissed) > 0) outbox_.answer(call, state_.dropped);
}

std::size_t Queue::refuse_receivers(const std::function<bool(HandleKey)>& which, const Error& reason) {
  return std::erase_if(state_.receivers, [&](const Receiver& receiver) {
    if (!which({receiver.call.peer, receiver.handle})) return false;
    outbox_.refuse(receiver.call, reason);
    return true;
  });
}

void Queue::arm(HandleKey watcher) {
  state_.armed.insert(watcher);
  if (!state_.values.empty()) wake_watchers();
}

void Queue::wake(HandleKey watcher) {
  if (state_.armed.erase(watcher) > 0) outbox_.readable(watcher.first, watcher.second);
}

void Queue::wake_watchers(const std::function<bool(HandleKey)>& which) {
  std::erase_if(state_.armed, [&](HandleKey watcher) {
    if (which && !which(watcher)) return false;
    outbox_.readable(watcher.first, watcher.second);
    return true;
  });
}

const ClientLimit* Queue::brake(const SharedLimit& sender) const {
  return !state_.drops_oldest && payer(sender)->is_spent() ? payer(sender).get() : nullptr;
}

std::uint64_t Queue::room(const SharedLimit& sender) const {
  // An empty queue still takes a value, so that what waits in others cannot starve its receivers.
  if (const ClientLimit* spent = brake(sender))
    return state_.values.empty() && !spent->is_overdrawn() ? 1 : 0;
  return state_.drops_oldest
             ? unlimited
             : state_.capacity - std::min<std::uint64_t>(state_.capacity, state_.values.size());
}

void Queue::record(Recorder& recorder, Move::Kind kind, const Entry* entry) const {
  recorder.add(entry != nullptr
                   ? Move{number_, kind, recorder.number_of(entry->bundle), entry->charge.payer()}
                   : Move{number_, kind});
}

void Queue::record_terms(Recorder& recorder) const {
  recorder.add(records::Queue{number_, state_.capacity, state_.drops_oldest, state_.dropped});
}

void Queue::save(Recorder& recorder) const {
  // Its handle names the `subscriber`. Each watched handle is `armed` again, which at worst reports a value
  // that is there twice.
  const auto& [capacity, drops_oldest, subscriber, values, receivers, armed, dropped] = state_;
  record_terms(recorder);
  for (const Entry& entry : values) record(recorder, Move::push_back, &entry);
}

void Queue::restore(Restorer& restorer, const Snapshot::Queue& saved) {
  state_.dropped = saved.record.dropped;
  for (const auto& [number, peer] : saved.values) {
    SharedBundle bundle = restorer.bundle_at(number);
    const bool is_subscribers = state_.subscriber && state_.subscriber->peer == peer;
    LimitCharge charge(is_subscribers ? state_.subscriber : restorer.limit_of(peer, Resource::queued_bytes),
                       bundle->weight());
    put(Move::push_back, {std::move(bundle), std::move(charge)});
  }
}

}  // namespace tensorbus::core
