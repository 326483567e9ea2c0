#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/bus_state.h"
#include "client/src/codec/pack.h"
#include "client/src/session/incoming_values.h"
#include "proto/names.h"

namespace tensorbus {
namespace {

using detail::BusState;
using detail::Connection;
using detail::Endpoint;
using detail::HandleState;
using detail::Lock;

void check_open(const Endpoint& endpoint) {
  if (endpoint.closed)
    throw base::error(ErrorCode::closed, "this handle to {} is closed", base::quote(endpoint.name));
}

void check_usable(Endpoint& endpoint) {
  check_open(endpoint);
  if (endpoint.must_report_crash) throw detail::Crash();
  const std::optional<Error> refusal = std::exchange(endpoint.late_refusal, std::nullopt);
  if (refusal && refusal->code() == ErrorCode::closed) throw LateRefusal(*refusal);
  if (refusal) throw Error(*refusal);
}

// One call on an endpoint. It has the connection's lock, and keeps the broker's handle open.
class EndpointCall {
 public:
  EndpointCall(Connection& connection, Endpoint& endpoint, Lock lock)
      : connection_(connection), endpoint_(endpoint), lock_(std::move(lock)) {
    check_open(endpoint_);
    ++endpoint_.calls_in_flight;
  }
  explicit EndpointCall(const HandleState& handle)
      : EndpointCall(*handle.bus->connection, *handle.endpoint, handle.bus->connection->lock_for_call()) {}
  EndpointCall(const EndpointCall&) = delete;
  EndpointCall& operator=(const EndpointCall&) = delete;
  ~EndpointCall() { connection_.end_call_on(endpoint_); }

  // A crash that ends the work is the one that the handle has to report.
  void run(const std::function<void(Lock&)>& work) {
    try {
      check_usable(endpoint_);
      work(lock_);
    } catch (const detail::Crash&) {
      if (endpoint_.role == wire::Open::SUBSCRIBER) await_subscription();
      endpoint_.must_report_crash = false;
      throw;
    }
  }

 private:
  // What is published after the report must arrive.
  void await_subscription() {
    wire::Request request;
    request.mutable_ping();
    detail::Wait wait(no_wait, endpoint_.closed);
    detail::despite_crashes([&] { connection_.call(lock_, request, wait); });
  }

  Connection& connection_;
  Endpoint& endpoint_;
  Lock lock_;
};

void await_credit(Connection& connection, Lock& lock, const std::shared_ptr<Endpoint>& sender,
                  detail::Wait& wait) {
  while (sender->sent >= sender->limit) {
    wire::Request request;
    request.mutable_await_room()->set_handle(sender->id);
    request.mutable_await_room()->set_wait(wait.blocks);
    connection.call(lock, request, wait, sender);
    check_usable(*sender);
  }
}

// A value that is ready to go. It holds storages, so declare it before the lock.
class OutgoingValue {
 public:
  OutgoingValue(Connection& connection, const Value& value, const SendOptions& options)
      : connection_(connection),
        storages_(detail::pack(connection, value, {.copy = options.copy, .stream = options.stream},
                               *request_.mutable_send()->mutable_bundle())) {}

  void send(Lock& lock, const std::shared_ptr<Endpoint>& sender, Timeout timeout) {
    detail::Wait wait(timeout, sender->closed);
    await_credit(connection_, lock, sender, wait);
    post(lock, sender, wait);
  }

  // It is the subscribers that hear of a crash. A value that may have gone out is not sent twice.
  void publish(Lock& lock, const std::shared_ptr<Endpoint>& publisher, Timeout timeout) {
    detail::Wait wait(timeout, publisher->closed);
    detail::despite_crashes([&] { await_credit(connection_, lock, publisher, wait); });
    try {
      post(lock, publisher, wait);
    } catch (const detail::Crash&) {
      return;
    }
  }

 private:
  void post(Lock& lock, const std::shared_ptr<Endpoint>& sender, const detail::Wait& wait) {
    ++sender->sent;
    request_.mutable_send()->set_handle(sender->id);
    connection_.send(lock, request_, storages_, wait);
  }

  Connection& connection_;
  wire::Request request_;
  std::vector<detail::SharedStorage> storages_;
};

// Empty if the wait ends first.
std::vector<Value> receive(const HandleState& handle, std::size_t most, Timeout timeout) {
  Connection& connection = *handle.bus->connection;
  Endpoint& endpoint = *handle.endpoint;
  detail::Wait wait(timeout, endpoint.closed);
  wire::Request request;
  request.mutable_receive()->set_handle(endpoint.id);
  request.mutable_receive()->set_most(most);
  request.mutable_receive()->set_wait(wait.blocks);
  detail::IncomingValues incoming(connection, &endpoint);
  std::vector<Value> values;
  EndpointCall(handle).run([&](Lock& lock) {
    // The broker reports again after this request, if there is still something to take.
    if (endpoint.readable) endpoint.readable->clear();
    incoming.fetch(lock, [&] { return connection.call(lock, request, wait, handle.endpoint); });
    if (!endpoint.must_report_crash) endpoint.dropped = std::max(endpoint.dropped, incoming.reply().number());
    incoming.unpack_into(lock, values);
  });
  return values;
}

wire::Open open_request(wire::Open::Role role, std::string_view name) {
  wire::Open request;
  request.set_role(role);
  request.set_name(proto::checked_name(name));
  return request;
}

std::shared_ptr<HandleState> open_handle(const std::shared_ptr<BusState>& bus, wire::Open request) {
  Lock lock = bus->lock_for_call();
  auto endpoint = bus->connection->open_endpoint(lock, std::move(request), *bus);
  lock.unlock();
  return std::make_shared<HandleState>(bus, std::move(endpoint));
}

// A Bus keeps its publishers open, so that only the first publish on a topic takes a round trip.
std::shared_ptr<Endpoint> publisher_for(BusState& bus, Lock& lock, std::string_view topic) {
  constexpr std::size_t most_kept = 1024;
  if (const auto found = bus.publishers.find(topic); found != bus.publishers.end()) return found->second;
  auto opened = bus.connection->open_endpoint(lock, open_request(wire::Open::PUBLISHER, topic), bus);
  if (bus.publishers.size() >= most_kept) {
    std::erase_if(bus.publishers, [&](const auto& entry) {
      if (entry.second->calls_in_flight == 0) bus.connection->close_endpoint(lock, *entry.second);
      return entry.second->closed;
    });
  }
  const auto [entry, is_first] = bus.publishers.emplace(topic, opened);
  if (!is_first) bus.connection->close_endpoint(lock, *opened);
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
  Connection& connection = *state_->connection;
  OutgoingValue outgoing(connection, value, options);
  Lock lock = state_->lock_for_call();
  const std::shared_ptr<Endpoint> publisher = publisher_for(*state_, lock, topic);
  // A new subscriber that blocks has lowered the credit.
  connection.read_events();
  EndpointCall(connection, *publisher, std::move(lock)).run([&](Lock& held) {
    outgoing.publish(held, publisher, options.timeout);
  });
}

void Channel::send(const Value& value, Timeout timeout) { send(value, SendOptions{.timeout = timeout}); }

void Channel::send(const Value& value, const SendOptions& options) {
  Connection& connection = *state().bus->connection;
  OutgoingValue outgoing(connection, value, options);
  Lock lock = connection.lock_for_call();
  // The socket of a broker that has crashed still takes bytes, and a sender that then left would never know.
  connection.read_events();
  connection.throw_if_lost();
  EndpointCall(connection, *state().endpoint, std::move(lock)).run([&](Lock& held) {
    outgoing.send(held, state().endpoint, options.timeout);
  });
}

void Channel::wait_for_room(Timeout timeout) {
  detail::Wait wait(timeout, state().endpoint->closed);
  EndpointCall(state()).run(
      [&](Lock& lock) { await_credit(*state().bus->connection, lock, state().endpoint, wait); });
}

void Channel::flush() {
  wire::Request request;
  request.mutable_ping();
  EndpointCall(state()).run([&](Lock& lock) {
    state().bus->connection->call(lock, request);
    check_usable(*state().endpoint);
  });
}

void Channel::finish() {
  wire::Request request;
  request.set_finish(state().endpoint->id);
  EndpointCall(state()).run([&](Lock& lock) { state().bus->connection->call(lock, request); });
}

std::uint64_t Channel::serial() const {
  const Lock lock = state().bus->connection->lock();
  return state().endpoint->serial;
}

Value Receiver::recv(Timeout timeout) { return std::move(recv_many(1, timeout).front()); }

std::vector<Value> Receiver::recv_many(std::size_t most, Timeout timeout) {
  if (most == 0) throw base::invalid("recv_many needs room for at least one value");
  std::vector<Value> values = receive(*state_, most, timeout);
  if (values.empty())
    throw base::error(ErrorCode::timeout, "nothing came from {} in time",
                      base::quote(state_->endpoint->name));
  return values;
}

std::optional<Value> Receiver::try_recv() {
  std::vector<Value> values = receive(*state_, 1, no_wait);
  if (values.empty()) return std::nullopt;
  return std::move(values.front());
}

void Receiver::put_back(const std::vector<Value>& values) {
  Connection& connection = *state_->bus->connection;
  const Endpoint& endpoint = *state_->endpoint;
  wire::Request request;
  wire::GiveBack& batch = *request.mutable_give_back();
  batch.set_handle(endpoint.id);
  std::vector<detail::SharedStorage> storages;
  for (const Value& value : values) {
    std::ranges::move(detail::pack(connection, value, {}, *batch.add_bundles()),
                      std::back_inserter(storages));
  }
  if (request.ByteSizeLong() > proto::max_frame_bytes)
    throw base::invalid("no one receive brought all these values");
  Lock lock = connection.lock_for_call();
  check_open(endpoint);
  connection.send(lock, request, storages, detail::Wait(forever, endpoint.closed));
}

int Receiver::native_handle() {
  Connection& connection = *state_->bus->connection;
  Endpoint& endpoint = *state_->endpoint;
  {
    // An event loop asks again when it unregisters, perhaps after the handle or the broker has gone.
    const Lock lock = connection.lock();
    if (endpoint.readable) return endpoint.readable->descriptor();
  }
  const Lock lock = connection.lock_for_call();
  check_open(endpoint);
  const int descriptor = connection.watch_endpoint(endpoint);
  // The receive is what reports these.
  if (endpoint.must_report_crash || endpoint.late_refusal) endpoint.readable->raise();
  return descriptor;
}

std::size_t Receiver::capacity() const { return state_->endpoint->capacity; }

void Receiver::close() { state_->close(); }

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
  const Lock lock = state().bus->connection->lock();
  return state().endpoint->dropped_before_crash + state().endpoint->dropped;
}

}  // namespace tensorbus
