#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/bus_state.h"
#include "client/src/link/counted.h"
#include "client/src/memory/pack.h"
#include "client/src/session/incoming_values.h"
#include "proto/names.h"

namespace tensorbus {
namespace {

using detail::BoardUser;
using detail::BusState;
using detail::CallLock;
using detail::connection_lock;
using detail::Handle;
using detail::HandleOwner;
using detail::SharedHandle;

void check_open(const Handle& handle) REQUIRES(connection_lock) {
  if (handle.is_closed())
    throw base::error(ErrorCode::closed, "this handle to {} is closed", base::quote(handle.name));
}

void check_usable(Handle& handle) REQUIRES(connection_lock) {
  check_open(handle);
  const std::optional<Error> refusal = std::exchange(handle.late_refusal, std::nullopt);
  if (refusal && refusal->code() == ErrorCode::closed) throw LateRefusal(*refusal);
  if (refusal) throw Error(*refusal);
}

detail::Wait wait_on(const Handle& handle, Timeout timeout) {
  return {timeout, [&handle] { return handle.is_closed(); }};
}

// Runs one call on a handle, which stays open at the broker meanwhile.
template <typename Work>
void call_on(const BusState& bus, Handle& handle, const Work& work) REQUIRES(connection_lock) {
  check_open(handle);
  const detail::CallInFlight in_flight(bus.connection->handles(), handle.id);
  check_usable(handle);
  work();
}

void await_credit(const BusState& bus, Handle& sender, detail::Wait& wait) REQUIRES(connection_lock) {
  for (bus.link.await_short_queue(wait); !sender.has_credit(); bus.link.await_short_queue(wait)) {
    wire::Request request;
    request.mutable_await_room()->set_handle(sender.id);
    request.mutable_await_room()->set_wait(wait.blocks);
    const detail::Counted waiting(sender.waits_for_room);
    bus.link.call(request, wait, sender.id);
    sender.gave_up_credit_at = 0;
    check_usable(sender);
  }
}

// Null if the handle's calls all go by the socket.
BoardUser* board_user_of(const BusState& bus, Handle& handle) REQUIRES(connection_lock) {
  return bus.connection->board_users().of(handle);
}

// A value that is ready to go.
class OutgoingValue {
 public:
  OutgoingValue(const BusState& bus, const Value& value, const SendOptions& options)
      : bus_(bus),
        storages_(
            detail::pack(bus.memory, value, {.copy = options.copy, .stream = options.stream}, bundle_)) {}

  void send(Handle& sender, Timeout timeout) REQUIRES(connection_lock) {
    detail::Wait wait = wait_on(sender, timeout);
    BoardUser* const board = board_user_of(bus_, sender);
    if (board != nullptr && board->send(sender, bundle_, storages_, wait)) return;
    // The broker may have stopped, or lowered the credit, as for a new subscriber that blocks. A sender that
    // then left would never know.
    bus_.link.read_events();
    bus_.link.throw_if_lost();
    check_usable(sender);
    await_credit(bus_, sender, wait);
    ++sender.sent;
    wire::Request request;
    request.mutable_send()->set_handle(sender.id);
    request.mutable_send()->mutable_bundle()->Swap(&bundle_);
    if (board != nullptr) board->note_socket_send();
    bus_.memory.note_sent(storages_);
    bus_.link.send(request, wait);
  }

 private:
  const BusState& bus_;
  wire::Bundle bundle_;
  std::vector<detail::SharedStorage> storages_;
};

void receive_by_socket(const BusState& bus, Handle& handle, std::size_t most, detail::Wait& wait,
                       detail::IncomingValues& incoming) REQUIRES(connection_lock) {
  wire::Request request;
  request.mutable_receive()->set_handle(handle.id);
  request.mutable_receive()->set_most(most);
  request.mutable_receive()->set_wait(wait.blocks);
  if (BoardUser* board = board_user_of(bus, handle))
    board->note_socket_receive(handle, *request.mutable_receive());
  // The broker says "readable" again after this request, if there is still something to take.
  if (handle.readable) handle.readable->clear();
  const std::uint64_t earlier_returns = handle.returns;
  const auto call = [&]() REQUIRES(connection_lock) { return bus.link.call(request, wait, handle.id); };
  incoming.fetch(std::cref(call));
  handle.confirmed_returns = std::max(handle.confirmed_returns, earlier_returns);
  handle.dropped = std::max(handle.dropped, incoming.reply().number());
}

// Empty if the wait ends first.
std::vector<Value> receive(const BusState& bus, Handle& handle, std::size_t most, Timeout timeout) {
  detail::Wait wait = wait_on(handle, timeout);
  detail::IncomingValues incoming(bus.memory, handle.id);
  const auto take = [&](const proto::LaneEntry& copy, const std::function<bool()>& take_slot)
                        REQUIRES(connection_lock) { return incoming.take(copy, take_slot); };
  std::vector<Value> values;
  const CallLock lock(bus.link);
  call_on(bus, handle, [&]() REQUIRES(connection_lock) {
    try {
      BoardUser* const board = board_user_of(bus, handle);
      if (board == nullptr || !board->receive(handle, most, wait, std::cref(take)))
        receive_by_socket(bus, handle, most, wait, incoming);
      values = incoming.decode();
    } catch (const Error&) {
      ++handle.returns;
      throw;
    }
    if (values.size() < incoming.count()) ++handle.returns;
  });
  return values;
}

wire::Open open_request(wire::Open::Role role, std::string_view name) {
  wire::Open request;
  request.set_role(role);
  request.set_name(proto::checked_name(name));
  return request;
}

SharedHandle open_at_broker(const BusState& bus, wire::Open open) REQUIRES(connection_lock) {
  detail::Handles& handles = bus.connection->handles();
  SharedHandle handle = handles.begin_open(open, &bus);
  wire::Request request;
  *request.mutable_open() = std::move(open);
  try {
    handles.finish_open(*handle, bus.link.call(request));
  } catch (const Error&) {
    handles.fail_open(*handle);
    throw;
  }
  return handle;
}

std::shared_ptr<HandleOwner> open_handle(const std::shared_ptr<BusState>& bus, wire::Open request) {
  const detail::BusLock lock(*bus);
  return std::make_shared<HandleOwner>(bus, open_at_broker(*bus, std::move(request)));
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
  wire::Open request = open_request(wire::Open::CHANNEL, name);
  if (capacity) request.set_capacity(*capacity);
  return Channel(open_handle(state_, std::move(request)));
}

Channel Bus::rejoin(std::string_view name, std::size_t capacity, std::uint64_t serial) {
  wire::Open request = open_request(wire::Open::CHANNEL, name);
  request.set_capacity(capacity);
  request.set_rejoin(serial);
  return Channel(open_handle(state_, std::move(request)));
}

void Bus::delete_channel(std::string_view name) {
  wire::Request request;
  request.set_delete_channel(proto::checked_name(name));
  state_->call(request);
}

Subscription Bus::subscribe(std::string_view topic, const SubscribeOptions& options) {
  wire::Open request = open_request(wire::Open::SUBSCRIBER, topic);
  request.set_capacity(options.capacity);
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
  call_on(bus, *state().handle, [&]() REQUIRES(connection_lock) {
    BoardUser* const board = board_user_of(bus, *state().handle);
    if (board == nullptr || !board->await_room(*state().handle, wait))
      await_credit(bus, *state().handle, wait);
  });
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
  call_on(bus, *state().handle, [&]() REQUIRES(connection_lock) { bus.link.call(request); });
}

std::uint64_t Channel::serial() const {
  const detail::Lock lock(state().bus->link.mutex());
  return state().handle->serial;
}

Value Receiver::recv(Timeout timeout) { return std::move(recv_many(1, timeout).front()); }

std::vector<Value> Receiver::recv_many(std::size_t most, Timeout timeout) {
  if (most == 0) throw base::invalid("recv_many needs room for at least one value");
  std::vector<Value> values = receive(*state_->bus, *state_->handle, most, timeout);
  if (values.empty())
    throw base::error(ErrorCode::timeout, "nothing came from {} in time", base::quote(state_->handle->name));
  return values;
}

std::optional<Value> Receiver::try_recv() {
  std::vector<Value> values = receive(*state_->bus, *state_->handle, 1, no_wait);
  if (values.empty()) return std::nullopt;
  return std::move(values.front());
}

void Receiver::put_back(const std::vector<Value>& values) {
  const BusState& bus = *state_->bus;
  wire::Request request;
  wire::GiveBack& batch = *request.mutable_give_back();
  batch.set_handle(state_->handle->id);
  std::vector<detail::SharedStorage> storages;
  for (const Value& value : values)
    std::ranges::move(detail::pack(bus.memory, value, {}, *batch.add_bundles()),
                      std::back_inserter(storages));
  if (request.ByteSizeLong() > proto::max_frame_bytes)
    throw base::invalid("no one receive brought all these values");
  const CallLock lock(bus.link);
  check_open(*state_->handle);
  ++state_->handle->returns;
  if (BoardUser* board = board_user_of(bus, *state_->handle)) board->note_put_back();
  bus.memory.note_sent(storages);
  bus.link.send(request, wait_on(*state_->handle, forever));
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

void Receiver::close() {
  detail::Connection& connection = *state_->bus->connection;
  const detail::Lock lock(connection.mutex());
  connection.handles().close(state_->handle->id);
  if (state_->handle->calls_in_flight > 0) connection.link().end_closed_waits();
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
