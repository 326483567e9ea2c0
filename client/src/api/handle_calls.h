#pragma once

#include <functional>

#include "client/src/api/bus_state.h"
#include "client/src/session/incoming_values.h"

// The steps that channels, topics and services have in common.
namespace tensorbus::detail {

wire::Open open_request(wire::Open::Role role, std::string_view name,
                        std::optional<std::size_t> capacity = std::nullopt);
SharedHandle open_at_broker(const BusState& bus, wire::Open open) REQUIRES(connection_lock);
std::shared_ptr<HandleOwner> open_handle(const std::shared_ptr<BusState>& bus, wire::Open request);
// It also ends the waits on the handle.
void close_handle(const HandleOwner& owner, Handle::Ending ending) REQUIRES(connection_lock);

// After an owner's close, so that every later send fails. It gives up soon on a broker that is silent or
// lost.
void await_end(Link& link) REQUIRES(connection_lock);

void check_open(const Handle& handle) REQUIRES(connection_lock);
// It also throws the refusal of an earlier send.
void check_usable(Handle& handle) REQUIRES(connection_lock);
Wait wait_on(const Handle& handle, Timeout timeout);

// Runs one call on a handle, which stays open at the broker meanwhile.
template <typename Work>
void call_on(const BusState& bus, Handle& handle, const Work& work) REQUIRES(connection_lock) {
  check_open(handle);
  const CallInFlight in_flight(bus.connection->handles(), handle.id);
  check_usable(handle);
  work();
}

bool has_room(const BusState& bus, Handle& sender) REQUIRES(connection_lock);
// Returns once a send would not wait.
void await_room(const BusState& bus, Handle& sender, Wait& wait) REQUIRES(connection_lock);

// A value that is ready to go.
class OutgoingValue {
 public:
  OutgoingValue(const BusState& bus, const Value& value, const SendOptions& options,
                std::string metadata = {});

  void send(Handle& sender, Timeout timeout) REQUIRES(connection_lock);
  // Even if send() has thrown.
  [[nodiscard]] bool may_arrive() const { return may_arrive_; }
  wire::Bundle& bundle() { return bundle_; }
  [[nodiscard]] const std::vector<SharedStorage>& storages() const { return storages_; }

 private:
  const BusState& bus_;
  wire::Bundle bundle_;
  std::vector<SharedStorage> storages_;
  bool may_arrive_ = false;
};

// For a call on the handle. Empty if the wait ends first.
std::vector<Value> receive(const BusState& bus, Handle& handle, std::size_t most, Wait& wait,
                           IncomingValues& incoming) REQUIRES(connection_lock);
// Each goes to the front of the queue, unless `is_wanted` says no to its index, which is asked under the
// lock.
void give_back(const HandleOwner& owner, std::vector<OutgoingValue> values,
               const std::function<bool(std::size_t)>& is_wanted = nullptr) EXCLUDES(connection_lock);
std::size_t depth_of(const HandleOwner& owner) EXCLUDES(connection_lock);

}  // namespace tensorbus::detail
