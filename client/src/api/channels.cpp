#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/handle_calls.h"
#include "proto/names.h"

namespace tensorbus {
namespace {

using detail::BusState;
using detail::call_on;
using detail::CallLock;
using detail::connection_lock;
using detail::Handle;
using detail::HandleOwner;
using detail::open_handle;
using detail::open_request;
using detail::OutgoingValue;
using detail::SharedHandle;

// Empty if the wait ends first.
std::vector<Value> receive_values(const HandleOwner& owner, std::size_t most, Timeout timeout) {
  const BusState& bus = *owner.bus;
  Handle& handle = *owner.handle;
  detail::Wait wait = wait_on(handle, timeout);
  detail::IncomingValues incoming(bus.memory, handle.id);
  std::vector<Value> values;
  const CallLock lock(bus.link);
  call_on(bus, handle,
          [&]() REQUIRES(connection_lock) { values = receive(bus, handle, most, wait, incoming); });
  return values;
}

// A Bus keeps its publishers open, so that only the first publish on a topic takes a round trip.
SharedHandle publisher_for(BusState& bus, std::string_view topic) REQUIRES(connection_lock) {
  constexpr std::size_t most_kept = 1024;
  if (const auto found = bus.publishers.find(topic); found != bus.publishers.end()) return found->second;
  detail::Handles& handles = bus.connection->handles();
  const SharedHandle opened = open_at_broker(bus, open_request(wire::Open::PUBLISHER, topic));
  if (bus.publishers.size() >= most_kept) {
    std::erase_if(bus.publishers, [&](const auto& entry) {
      if (entry.second->calls_in_flight == 0) handles.close(entry.second->id);
      return entry.second->is_closed();
    });
  }
  // Another thread may have opened one while this one waited for the broker.
  const auto [entry, is_first] = bus.publishers.emplace(topic, opened);
  if (!is_first) handles.close(opened->id);
  return entry->second;
}

}  // namespace

Channel Bus::channel(std::string_view name, std::optional<std::size_t> capacity) {
  return channel(name, ChannelOptions{capacity});
}

Channel Bus::channel(std::string_view name, const ChannelOptions& options) {
  const auto opened = open_handle(
      state_, open_request(options.owned ? wire::Open::OWNER : wire::Open::CHANNEL, name, options.capacity));
  opened->ends_cleanly = options.finishes_when_dropped;
  return Channel(opened);
}

Channel Bus::rejoin(std::string_view name, std::size_t capacity, std::uint64_t serial) {
  wire::Open request = open_request(wire::Open::CHANNEL, name, capacity);
  request.set_rejoin(serial);
  return Channel(open_handle(state_, std::move(request)));
}

void Bus::delete_channel(std::string_view name) {
  wire::Request request;
  request.set_delete_channel(proto::checked_name(name));
  state_->call(request);
}

Subscription Bus::subscribe(std::string_view topic, const SubscribeOptions& options) {
  wire::Open request = open_request(wire::Open::SUBSCRIBER, topic, options.capacity);
  request.set_drop_oldest(options.overflow.value == Overflow::drop_oldest);
  return Subscription(open_handle(state_, std::move(request)));
}

void Bus::publish(std::string_view topic, const Value& value, const SendOptions& options) {
  OutgoingValue outgoing(*state_, value, options);
  const detail::BusLock lock(*state_);
  const SharedHandle publisher = publisher_for(*state_, topic);
  call_on(*state_, *publisher,
          [&]() REQUIRES(connection_lock) { outgoing.send(*publisher, options.timeout); });
}

void Channel::send(const Value& value, Timeout timeout) { send(value, SendOptions{.timeout = timeout}); }

void Channel::send(const Value& value, const SendOptions& options) {
  const BusState& bus = *state().bus;
  OutgoingValue outgoing(bus, value, options);
  const CallLock lock(bus.link);
  call_on(bus, *state().handle,
          [&]() REQUIRES(connection_lock) { outgoing.send(*state().handle, options.timeout); });
}

void Channel::wait_for_room(Timeout timeout) {
  const BusState& bus = *state().bus;
  detail::Wait wait = wait_on(*state().handle, timeout);
  const CallLock lock(bus.link);
  call_on(bus, *state().handle, [&]() REQUIRES(connection_lock) { await_room(bus, *state().handle, wait); });
}

void Channel::flush() {
  const BusState& bus = *state().bus;
  wire::Request request;
  request.mutable_ping();
  const CallLock lock(bus.link);
  call_on(bus, *state().handle, [&]() REQUIRES(connection_lock) {
    bus.link.call(request);
    check_usable(*state().handle);
  });
}

void Channel::finish() {
  const BusState& bus = *state().bus;
  wire::Request request;
  request.set_finish(state().handle->id);
  const CallLock lock(bus.link);
  call_on(bus, *state().handle,
          [&]() REQUIRES(connection_lock) { bus.link.call(request, nullptr, {state().handle->id}); });
}

void Channel::abort() {
  const detail::Lock lock(state().bus->link.mutex());
  close_handle(state(), Handle::Ending::abrupt);
}

std::uint64_t Channel::serial() const {
  const detail::Lock lock(state().bus->link.mutex());
  return state().handle->serial;
}

Value Receiver::recv(Timeout timeout) { return std::move(recv_many(1, timeout).front()); }

std::vector<Value> Receiver::recv_many(std::size_t most, Timeout timeout) {
  if (most == 0) throw base::invalid("recv_many needs room for at least one value");
  std::vector<Value> values = receive_values(*state_, most, timeout);
  if (values.empty())
    throw base::error(ErrorCode::timeout, "nothing came from {} in time", base::quote(state_->handle->name));
  return values;
}

std::optional<Value> Receiver::try_recv() {
  std::vector<Value> values = receive_values(*state_, 1, no_wait);
  if (values.empty()) return std::nullopt;
  return std::move(values.front());
}

void Receiver::put_back(const std::vector<Value>& values) {
  std::vector<OutgoingValue> outgoing;
  outgoing.reserve(values.size());
  for (const Value& value : values) outgoing.emplace_back(*state_->bus, value, SendOptions());
  give_back(*state_, std::move(outgoing));
}

int Receiver::native_handle() {
  detail::Connection& connection = *state_->bus->connection;
  Handle& handle = *state_->handle;
  const detail::Lock lock(connection.mutex());
  // An event loop asks again when it unregisters, perhaps after the handle or the broker has gone.
  if (!handle.readable) {
    connection.link().begin_call();
    check_open(handle);
    connection.handles().watch(handle);
    connection.housekeeper().wake();
  }
  return handle.readable->descriptor();
}

std::size_t Receiver::capacity() const { return state_->handle->capacity; }

std::size_t Receiver::depth() { return depth_of(*state_); }

void Receiver::close() {
  const detail::Lock lock(state_->bus->link.mutex());
  close_handle(*state_, Handle::Ending::clean);
}

Receiver::Iterator Receiver::begin() {
  Iterator first(*this);
  ++first;
  return first;
}

Receiver::Iterator& Receiver::Iterator::operator++() {
  current_ = {};  // Its memory can be reused during the wait.
  try {
    current_ = source_->recv();
  } catch (const LateRefusal&) {
    throw;
  } catch (const Error& failure) {
    if (failure.code() != ErrorCode::closed) throw;
    source_ = nullptr;
  }
  return *this;
}

std::uint64_t Subscription::dropped() const {
  const detail::Lock lock(state().bus->link.mutex());
  return state().handle->dropped;
}

}  // namespace tensorbus
