#include <tensorbus/channel.h>

#include "base/text.h"
#include "client/src/api/handle_calls.h"

namespace tensorbus {

// It keeps its handle open at the broker, which would otherwise take the value back while it is in use.
struct detail::LeaseState {
  LeaseState(std::shared_ptr<HandleOwner> its_channel, proto::RequestId its_id, std::uint32_t its_attempt)
      REQUIRES(connection_lock)
      : channel(std::move(its_channel)), id(its_id), attempt(its_attempt), forks(channel->bus->link.forks()) {
    channel->bus->connection->handles().begin_call(channel->handle->id);
  }
  LeaseState(const LeaseState&) = delete;
  LeaseState& operator=(const LeaseState&) = delete;
  ~LeaseState() { settle(wire::Settle::FAILED); }

  void settle(wire::Settle::Outcome outcome) {
    Link& link = channel->bus->link;
    const Lock lock(link.mutex());
    if (std::exchange(is_settled, true) || forks != link.forks()) return;
    link.notify(settlement(channel->handle->id, id, outcome));
    ++channel->handle->returns;
    channel->bus->connection->handles().end_call(channel->handle->id);
  }

  const std::shared_ptr<HandleOwner> channel;
  const proto::RequestId id;
  const std::uint32_t attempt;
  const std::uint64_t forks;
  Value value;
  bool is_settled = false;
};

Lease Channel::lease(Timeout timeout, std::uint32_t attempts) {
  const detail::BusState& bus = *state().bus;
  detail::Handle& handle = *state().handle;
  detail::Wait wait = detail::wait_on(handle, timeout);
  wire::Request request;
  request.mutable_lease()->set_handle(handle.id);
  request.mutable_lease()->set_wait(wait.blocks);
  request.mutable_lease()->set_most_attempts(attempts);
  std::shared_ptr<detail::LeaseState> lease;  // It outlives the lock, which its end takes.
  detail::IncomingValues incoming(bus.memory, handle.id);
  const detail::CallLock lock(bus.link);
  detail::call_on(bus, handle, [&]() REQUIRES(detail::connection_lock) {
    incoming.fetch([&]() REQUIRES(detail::connection_lock) {
      wire::Reply reply = bus.link.call(request, wait, handle.id);
      if (reply.attempt() != 0)
        lease = std::make_shared<detail::LeaseState>(shared_state(), reply.id(), reply.attempt());
      return reply;
    });
    if (!lease)
      throw base::error(ErrorCode::timeout, "nothing came from {} in time", base::quote(handle.name));
    lease->value = std::move(incoming.decode().at(0));
  });
  return Lease(lease);
}

const Value& Lease::value() const { return state_->value; }

std::uint32_t Lease::attempt() const { return state_->attempt; }

void Lease::done() { state_->settle(wire::Settle::DONE); }

void Lease::fail() { state_->settle(wire::Settle::FAILED); }

void Lease::put_back() { state_->settle(wire::Settle::UNUSED); }

}  // namespace tensorbus
