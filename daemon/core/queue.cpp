#include "daemon/core/queue.h"

#include <algorithm>
#include <ranges>

namespace tensorbus::core {
namespace {

// A batch takes no more values once it is this large, so that it always fits a frame.
constexpr std::size_t most_batch_bytes = 1 << 20;

}  // namespace

Queue::Queue(std::uint64_t capacity, bool drops_oldest, SharedLimit subscriber, Storages& storages,
             Outbox& outbox)
    : capacity_(capacity),
      drops_oldest_(drops_oldest),
      subscriber_(std::move(subscriber)),
      storages_(storages),
      outbox_(outbox) {}

std::uint64_t Queue::push(SharedBundle bundle, const SharedLimit& sender) {
  LimitCharge charge(payer(sender), bundle->weight());
  values_.push_back({std::move(bundle), std::move(charge)});
  const std::uint64_t before = dropped_;
  for (; drops_oldest_ && values_.size() > (subscriber_->is_spent() ? 1 : capacity_); ++dropped_)
    values_.pop_front();
  serve();
  return dropped_ - before;
}

void Queue::push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender) {
  for (const SharedBundle& bundle : std::views::reverse(bundles))
    values_.push_front({bundle, {payer(sender), bundle->weight()}});
  serve();
}

void Queue::receive(const Receiver& receiver) {
  receivers_.push_back(receiver);
  serve();
}

void Queue::serve() {
  for (; !values_.empty() && !receivers_.empty(); receivers_.pop_front()) {
    const Receiver& receiver = receivers_.front();
    if (storages_.refuse_unless_taken(receiver.call, *values_.front().bundle)) continue;
    std::vector<SharedBundle> batch;
    std::size_t bytes = 0;
    while (!values_.empty() && batch.size() < receiver.most) {
      SharedBundle& next = values_.front().bundle;
      bytes += next->encoded_bytes();
      if (!batch.empty() && (bytes > most_batch_bytes || !storages_.can_take(receiver.call.peer, *next)))
        break;
      batch.push_back(std::move(next));
      values_.pop_front();
    }
    storages_.deliver(receiver.call, {batch, dropped_, receiver.handle});
  }
  if (!values_.empty()) wake_watchers();
}

void Queue::dismiss(Call call) {
  const auto is_dismissed = [&](const Receiver& receiver) { return receiver.call == call; };
  if (std::erase_if(receivers_, is_dismissed) > 0) outbox_.answer(call, dropped_);
}

std::size_t Queue::refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason) {
  return std::erase_if(receivers_, [&](const Receiver& receiver) {
    if (!which(receiver)) return false;
    outbox_.refuse(receiver.call, reason);
    return true;
  });
}

void Queue::arm(HandleKey watcher) {
  armed_.insert(watcher);
  if (!values_.empty()) wake_watchers();
}

void Queue::wake_watchers() {
  for (const auto& [peer, handle] : armed_) outbox_.readable(peer, handle);
  armed_.clear();
}

const ClientLimit* Queue::brake(const SharedLimit& sender) const {
  return !drops_oldest_ && payer(sender)->is_spent() ? payer(sender).get() : nullptr;
}

std::uint64_t Queue::room(const SharedLimit& sender) const {
  // An empty queue still takes a value, so that what waits in others cannot starve its receivers.
  if (const ClientLimit* spent = brake(sender)) return values_.empty() && !spent->is_overdrawn() ? 1 : 0;
  return drops_oldest_ ? unlimited : capacity_ - std::min<std::uint64_t>(capacity_, values_.size());
}

}  // namespace tensorbus::core
