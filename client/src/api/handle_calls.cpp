#include "client/src/api/handle_calls.h"

#include "base/text.h"
#include "client/src/link/counted.h"
#include "client/src/memory/pack.h"
#include "proto/names.h"

namespace tensorbus::detail {
namespace {

// Null if the handle's calls all go by the socket.
BoardUser* board_user_of(const BusState& bus, Handle& handle) REQUIRES(connection_lock) {
  return bus.connection->board_users().of(handle);
}

// Null also while the broker's word counts for more than the board's.
BoardUser* board_for_sending(const BusState& bus, Handle& sender) REQUIRES(connection_lock) {
  BoardUser* const board = board_user_of(bus, sender);
  if (board != nullptr && sender.must_use_credit && board->has_room()) sender.must_use_credit = false;
  return sender.must_use_credit ? nullptr : board;
}

void await_credit(const BusState& bus, Handle& sender, Wait& wait) REQUIRES(connection_lock) {
  const ParkedCall* const parked = ParkedCall::of_this_thread();
  for (bus.link.await_short_queue(wait); !sender.has_credit(); bus.link.await_short_queue(wait)) {
    wire::Request request;
    request.mutable_await_room()->set_handle(sender.id);
    request.mutable_await_room()->set_wait(wait.blocks);
    // A parked call is not counted, so the handle may give up the credit that it brings.
    const bool is_new = parked == nullptr || parked->body != request.body_case() || parked->id == 0;
    if (is_new) sender.gave_up_credit_at = Handle::asking_again;
    const Counted waiting(sender.waits_for_room);
    bus.link.call(request, wait, sender.id);
    if (sender.gave_up_credit_at == Handle::asking_again) sender.gave_up_credit_at = 0;
    sender.must_use_credit = parked != nullptr || sender.role == wire::Open::CALLER;
    check_usable(sender);
  }
}

void receive_by_socket(const BusState& bus, Handle& handle, std::size_t most, Wait& wait,
                       IncomingValues& incoming) REQUIRES(connection_lock) {
  wire::Request request;
  request.mutable_receive()->set_handle(handle.id);
  request.mutable_receive()->set_most(most);
  request.mutable_receive()->set_wait(wait.blocks);
  const ParkedCall* const parked = ParkedCall::of_this_thread();
  if (BoardUser* board = parked == nullptr ? board_user_of(bus, handle) : nullptr)
    board->note_socket_receive(handle, *request.mutable_receive());
  // The broker says "readable" again after this request, if there is still something to take.
  if (handle.readable && (parked == nullptr || parked->id == 0)) handle.readable->clear();
  const std::uint64_t earlier_returns = parked == nullptr ? handle.returns : 0;
  const auto call = [&]() REQUIRES(connection_lock) { return bus.link.call(request, wait, handle.id); };
  incoming.fetch(std::cref(call));
  handle.confirmed_returns = std::max(handle.confirmed_returns, earlier_returns);
  handle.dropped = std::max(handle.dropped, incoming.reply().number());
}

}  // namespace

wire::Open open_request(wire::Open::Role role, std::string_view name, std::optional<std::size_t> capacity) {
  wire::Open request;
  request.set_role(role);
  request.set_name(proto::checked_name(name));
  if (capacity) request.set_capacity(*capacity);
  return request;
}

SharedHandle open_at_broker(const BusState& bus, wire::Open open) {
  Handles& handles = bus.connection->handles();
  SharedHandle handle = handles.begin_open(open, &bus);
  wire::Request request;
  *request.mutable_open() = std::move(open);
  const auto close_again = [&link = bus.link, id = handle->id](const wire::Reply& late)
                               REQUIRES(connection_lock) {
                                 wire::Request close;
                                 close.set_close(id);
                                 if (!late.has_failure()) link.notify(close);
                               };
  try {
    handles.finish_open(*handle, bus.link.call(request, nullptr, {.undo = close_again}));
  } catch (const Error&) {
    handles.fail_open(*handle);
    throw;
  }
  return handle;
}

std::shared_ptr<HandleOwner> open_handle(const std::shared_ptr<BusState>& bus, wire::Open request) {
  const BusLock lock(*bus);
  return std::make_shared<HandleOwner>(bus, open_at_broker(*bus, std::move(request)));
}

void close_handle(const HandleOwner& owner, Handle::Ending ending) {
  const bool ends_channel = owner.handle->is_owner && !owner.handle->is_closed();
  owner.bus->connection->handles().close(owner.handle->id, ending);
  if (owner.handle->calls_in_flight > 0) owner.bus->link.end_closed_waits();
  if (ends_channel) await_end(owner.bus->link);
}

void await_end(Link& link) try {
  wire::Request request;
  request.mutable_ping();
  Wait wait(std::chrono::milliseconds(100), [] { return false; });
  link.call(request, wait);
} catch (const Error& failure) {
  if (failure.code() == ErrorCode::interrupted) throw;
}

void check_open(const Handle& handle) {
  if (handle.is_closed())
    throw base::error(ErrorCode::closed, "this handle to {} is closed", base::quote(handle.name));
}

void check_usable(Handle& handle) {
  check_open(handle);
  const std::optional<Error> refusal = std::exchange(handle.late_refusal, std::nullopt);
  if (refusal && refusal->code() == ErrorCode::closed) throw LateRefusal(*refusal);
  if (refusal) throw Error(*refusal);
}

Wait wait_on(const Handle& handle, Timeout timeout) {
  return {timeout, [&handle] { return handle.is_closed(); }};
}

bool has_room(const BusState& bus, Handle& sender) {
  BoardUser* const board = board_user_of(bus, sender);
  return sender.has_credit() || (board != nullptr && board->has_room());
}

void await_room(const BusState& bus, Handle& sender, Wait& wait) {
  const ParkedCall* const parked = ParkedCall::of_this_thread();
  BoardUser* const board = parked != nullptr && parked->id != 0 ? nullptr : board_for_sending(bus, sender);
  if (board == nullptr || !board->await_room(sender, wait)) await_credit(bus, sender, wait);
}

OutgoingValue::OutgoingValue(const BusState& bus, const Value& value, const SendOptions& options,
                             std::string metadata)
    : bus_(bus),
      storages_(pack(bus.memory, value,
                     {.copy = options.copy, .metadata = std::move(metadata), .stream = options.stream},
                     bundle_)) {}

void OutgoingValue::send(Handle& sender, Timeout timeout) {
  Wait wait = wait_on(sender, timeout);
  BoardUser* const board = board_user_of(bus_, sender);
  may_arrive_ = board_for_sending(bus_, sender) != nullptr && board->send(sender, bundle_, storages_, wait);
  if (may_arrive_) return;
  // The broker may have stopped, or lowered the credit, as for a new subscriber that blocks. A sender that
  // then left would never know.
  bus_.link.read_events();
  bus_.link.throw_if_lost();
  check_usable(sender);
  await_credit(bus_, sender, wait);
  ++sender.sent;
  sender.must_use_credit = false;
  wire::Request request;
  request.mutable_send()->set_handle(sender.id);
  request.mutable_send()->mutable_bundle()->Swap(&bundle_);
  if (board != nullptr) board->note_socket_send();
  bus_.memory.note_sent(storages_);
  may_arrive_ = true;
  bus_.link.send(request, wait);
}

std::vector<Value> receive(const BusState& bus, Handle& handle, std::size_t most, Wait& wait,
                           IncomingValues& incoming) try {
  const auto take = [&](const proto::LaneEntry& copy, const std::function<bool()>& take_slot)
                        REQUIRES(connection_lock) { return incoming.take(copy, take_slot); };
  BoardUser* const board = ParkedCall::of_this_thread() == nullptr ? board_user_of(bus, handle) : nullptr;
  if (board == nullptr || !board->receive(handle, most, wait, std::cref(take)))
    receive_by_socket(bus, handle, most, wait, incoming);
  std::vector<Value> values = incoming.decode();
  if (values.size() < incoming.count()) ++handle.returns;
  return values;
} catch (const Error&) {
  ++handle.returns;
  throw;
}

void give_back(const HandleOwner& owner, std::vector<OutgoingValue> values,
               const std::function<bool(std::size_t)>& is_wanted) {
  const BusState& bus = *owner.bus;
  Handle& handle = *owner.handle;
  std::size_t bytes = 0;
  for (OutgoingValue& value : values) bytes += value.bundle().ByteSizeLong() + 8;
  if (bytes > proto::max_frame_bytes) throw base::invalid("no one receive brought all these values");
  wire::Request request;
  request.mutable_give_back()->set_handle(handle.id);
  const CallLock lock(bus.link);
  check_open(handle);
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (is_wanted && !is_wanted(index)) continue;
    request.mutable_give_back()->add_bundles()->Swap(&values[index].bundle());
    bus.memory.note_sent(values[index].storages());
  }
  ++handle.returns;
  if (BoardUser* board = board_user_of(bus, handle)) board->note_put_back();
  bus.link.send(request, wait_on(handle, forever));
}

std::size_t depth_of(const HandleOwner& owner) {
  wire::Request request;
  request.set_depth(owner.handle->id);
  const CallLock lock(owner.bus->link);
  std::size_t depth = 0;
  call_on(*owner.bus, *owner.handle, [&]() REQUIRES(connection_lock) {
    depth = owner.bus->link.call(request, nullptr, {owner.handle->id}).number();
  });
  return depth;
}

}  // namespace tensorbus::detail
