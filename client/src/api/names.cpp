#include <set>

#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/bus_state.h"
#include "client/src/memory/pack.h"
#include "client/src/session/incoming_values.h"
#include "proto/names.h"

namespace tensorbus {
namespace {

using detail::BusState;
using detail::connection_lock;
using detail::IncomingValues;
using proto::checked_name;

// The broker, how often its connection has been forked, and the name.
using Making = std::tuple<std::uint64_t, std::uint64_t, std::string>;

// Nothing if the reply is the right to make the name.
std::optional<Versioned> fetch(const BusState& bus, const std::function<wire::Reply()>& call,
                               IncomingValues::Gpus gpus = IncomingValues::Gpus::open) {
  IncomingValues incoming(bus.memory);
  const detail::BusLock lock(bus);
  incoming.fetch(call, gpus);
  std::vector<Value> values = incoming.decode();
  if (values.empty()) return std::nullopt;
  const wire::Reply& reply = incoming.reply();
  return Versioned{reply.number(), std::move(values.front()), incoming.metadata(0),
                   reply.has_tag() ? std::optional(reply.tag()) : std::nullopt};
}

std::vector<detail::SharedStorage> write_put(const BusState& bus, wire::Put& put, std::string_view name,
                                             const Value& value, const PutOptions& options) {
  put.set_name(checked_name(name));
  put.set_readonly(options.readonly);
  if (options.tag) put.set_tag(proto::checked_tag(*options.tag));
  put.set_evictable(options.evictable);
  put.set_cache(proto::checked_cache(options.cache));
  bus.check_open();
  return detail::pack(bus.memory, value, options, *put.mutable_bundle());
}

Versioned make_and_put(const BusState& bus, const wire::Request& claim,
                       const std::function<Value(PutOptions&)>& make, const CreateOptions& options) {
  PutOptions how{.readonly = options.readonly, .stream = options.stream};
  const Value value = make(how);
  how.tag = options.tag;
  wire::Request request;
  wire::Put& put = *request.mutable_put();
  const auto storages = write_put(bus, put, claim.get().name(), value, how);
  put.set_claim(claim.id());
  put.set_newer_than(options.newer_than);
  return fetch(bus,
               [&]() REQUIRES(connection_lock) {
                 bus.memory.note_sent(storages);
                 return bus.link.call(request);
               })
      .value();
}

NameInfo name_info_of(const wire::NameInfo& info) {
  return {info.name(),
          info.version(),
          info.storages(),
          info.bytes(),
          info.readonly(),
          info.device_bytes(),
          info.has_tag() ? std::optional(info.tag()) : std::nullopt,
          info.cache(),
          info.evictable(),
          info.in_use(),
          std::chrono::milliseconds(info.idle_ms())};
}

}  // namespace

std::uint64_t Bus::put(std::string_view name, const Value& value, const PutOptions& options) {
  wire::Request request;
  const auto storages = write_put(*state_, *request.mutable_put(), name, value, options);
  return state_->call(request, storages).number();
}

Value Bus::get(std::string_view name, Timeout timeout) { return get_versioned(name, 0, timeout).value; }

Versioned Bus::get_versioned(std::string_view name, std::uint64_t newer_than, Timeout timeout) {
  detail::Wait wait = state_->wait(timeout);
  wire::Request request;
  request.mutable_get()->set_name(checked_name(name));
  request.mutable_get()->set_newer_than(newer_than);
  request.mutable_get()->set_wait(wait.blocks);
  return fetch(*state_, [&]() REQUIRES(connection_lock) { return state_->link.call(request, wait); }).value();
}

Versioned Bus::inspect(std::string_view name) {
  wire::Request request;
  request.mutable_get()->set_name(checked_name(name));
  request.mutable_get()->set_on_any_device(true);
  return fetch(
             *state_, [&]() REQUIRES(connection_lock) { return state_->link.call(request); },
             IncomingValues::Gpus::leave_unopened)
      .value();
}

Value Bus::get_or_create(std::string_view name, const std::function<Value()>& make,
                         const CreateOptions& options) {
  return get_or_create_versioned(
             name, [&](PutOptions& /*how*/) { return make(); }, options)
      .value;
}

Versioned Bus::get_or_create_versioned(std::string_view name, const std::function<Value(PutOptions&)>& make,
                                       const CreateOptions& options) {
  thread_local std::set<Making> in_the_making;
  const Making made(broker_id(), state_->link.forks(), name);
  if (in_the_making.contains(made) && options.timeout.duration() != detail::Clock::duration::zero())
    throw base::invalid("this thread is making {}, and would wait for itself", base::quote(name));
  detail::Wait wait = state_->wait(options.timeout);
  wire::Request request;
  wire::Get& get = *request.mutable_get();
  get.set_name(checked_name(name));
  get.set_wait(wait.blocks);
  get.set_create(true);
  get.set_newer_than(options.newer_than);
  if (options.tag) get.set_tag(proto::checked_tag(*options.tag));
  if (auto found =
          fetch(*state_, [&]() REQUIRES(connection_lock) { return state_->link.call(request, wait); })) {
    return std::move(*found);
  }
  // The broker granted the right to make the name just before it read this call's cancellation. That has
  // passed the right on to the next caller.
  if (wait.cancelled) throw base::error(ErrorCode::timeout, "nobody made {} in time", base::quote(name));
  in_the_making.insert(made);
  try {
    Versioned stored = make_and_put(*state_, request, make, options);
    in_the_making.erase(made);
    return stored;
  } catch (...) {
    in_the_making.erase(made);
    const detail::Lock lock(state_->link.mutex());
    state_->link.calls().cancel(request.id());
    throw;
  }
}

void Bus::delete_name(std::string_view name) {
  wire::Request request;
  request.set_delete_name(checked_name(name));
  state_->call(request);
}

std::vector<NameInfo> Bus::names() {
  wire::Request request;
  request.mutable_list_names();
  const wire::Reply reply = state_->call(request);
  std::vector<NameInfo> names;
  for (const wire::NameInfo& info : reply.names()) names.push_back(name_info_of(info));
  return names;
}

std::optional<NameInfo> Bus::describe(std::string_view name) {
  wire::Request request;
  request.set_describe_name(checked_name(name));
  const wire::Reply reply = state_->call(request);
  return reply.names().empty() ? std::nullopt : std::optional(name_info_of(reply.names(0)));
}

}  // namespace tensorbus
