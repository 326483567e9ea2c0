#include "daemon/core/queue.h"

#include <algorithm>
#include <ranges>

#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"

namespace tensorbus::core {
namespace {

// A batch takes no more values once it is this large, so that it always fits a frame.
constexpr std::size_t most_batch_bytes = 1 << 20;

}  // namespace

Queue::Queue(std::uint64_t capacity, bool drops_oldest, SharedLimit subscriber, Storages& storages,
             Outbox& outbox)
    : storages_(storages), outbox_(outbox), state_{capacity, drops_oldest, std::move(subscriber)} {}

std::uint64_t Queue::push(SharedBundle bundle, const SharedLimit& sender) {
  LimitCharge charge(payer(sender), bundle->weight());
  state_.values.push_back({std::move(bundle), std::move(charge)});
  const std::uint64_t before = state_.dropped;
  for (; state_.drops_oldest && state_.values.size() > (state_.subscriber->is_spent() ? 1 : state_.capacity);
       ++state_.dropped)
    state_.values.pop_front();
  serve();
  return state_.dropped - before;
}

void Queue::push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender) {
  for (const SharedBundle& bundle : std::views::reverse(bundles))
    state_.values.push_front({bundle, {payer(sender), bundle->weight()}});
  serve();
}

void Queue::receive(const Receiver& receiver) {
  state_.receivers.push_back(receiver);
  serve();
}

void Queue::serve() {
  for (; !state_.values.empty() && !state_.receivers.empty(); state_.receivers.pop_front()) {
    const Receiver& receiver = state_.receivers.front();
    if (storages_.refuse_unless_taken(receiver.call, *state_.values.front().bundle)) continue;
    std::vector<SharedBundle> batch;
    std::size_t bytes = 0;
    while (!state_.values.empty() && batch.size() < receiver.most) {
      SharedBundle& next = state_.values.front().bundle;
      bytes += next->encoded_bytes();
      if (!batch.empty() && (bytes > most_batch_bytes || !storages_.can_take(receiver.call.peer, *next)))
        break;
      batch.push_back(std::move(next));
      state_.values.pop_front();
    }
    storages_.deliver(receiver.call, {batch, state_.dropped, receiver.handle});
  }
  if (!state_.values.empty()) wake_watchers();
}

void Queue::dismiss(Call call) {
  const auto is_dismissed = [&](const Receiver& receiver) { return receiver.call == call; };
  if (std::erase_if(state_.receivers, is_dismissed) > 0) outbox_.answer(call, state_.dropped);
}

std::size_t Queue::refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason) {
  return std::erase_if(state_.receivers, [&](const Receiver& receiver) {
    if (!which(receiver)) return false;
    outbox_.refuse(receiver.call, reason);
    return true;
  });
}

void Queue::arm(HandleKey watcher) {
  state_.armed.insert(watcher);
  if (!state_.values.empty()) wake_watchers();
}

void Queue::wake_watchers() {
  for (const auto& [peer, handle] : state_.armed) outbox_.readable(peer, handle);
  state_.armed.clear();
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

void Queue::save(Saver& saver, journal::Route::Queue& saved) const {
  // Each handle saves whether it is `armed`.
  const auto& [capacity, drops_oldest, subscriber, values, receivers, armed, dropped] = state_;
  saved.set_capacity(capacity);
  saved.set_drops_oldest(drops_oldest);
  saved.set_subscriber(subscriber ? subscriber->peer : 0);
  saved.set_dropped(dropped);
  for (const auto& [bundle, charge] : values) {
    saved.add_bundles(saver.number_of(bundle));
    saved.add_payers(charge.payer());
  }
}

void Queue::restore(Restorer& restorer, const journal::Route::Queue& saved) {
  check_record(saved.bundles_size() == saved.payers_size(), "queue");
  state_.dropped = saved.dropped();
  for (int at = saved.bundles_size() - 1; at >= 0; --at)
    push_front({&restorer.bundle_at(saved.bundles(at)), 1},
               restorer.limit_of(saved.payers(at), Resource::queued_bytes));
}

}  // namespace tensorbus::core
