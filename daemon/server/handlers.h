#pragma once

#include "daemon/server/broker_state.h"
#include "proto/tensorbus.pb.h"

// Handlers check a request and hand it to the core. They throw as the core does.
namespace tensorbus::server {

// One request's circumstances.
struct RequestContext {
  BrokerState& broker;
  Session& session;
  core::Call call;
  core::Time now;
  base::SharedFd descriptor;  // Null if none came with the request.

  [[nodiscard]] core::Registry& registry() const { return broker.registry; }
  [[nodiscard]] core::HandleKey key(proto::HandleId handle) const { return {call.peer, handle}; }
  // For a call that may have to wait. Throws unavailable if its client has too many that do.
  void check_may_wait() const;
  // Throws unavailable unless a descriptor came, which was to be `what`.
  void check_has_descriptor(std::string_view what) const;
  void answer(std::uint64_t number = 0) const { broker.events.answer(call, number); }
};

// dispatch.cpp
// Whether the answer could be wrong while other clients' earlier requests lie unread.
bool needs_all_clients_read(BrokerState& broker, core::PeerId peer, const wire::Request& request);
// Refusals are answered here. Only ProtocolError gets out.
void dispatch(const RequestContext& context, wire::Request& request);

// peer_handlers.cpp
void greet(const RequestContext& context, const wire::Hello& hello);
void rename(const RequestContext& context, const wire::Process& process);
void inherit(const RequestContext& context, const std::string& storages);
void fork(const RequestContext& context, const wire::Fork& fork);

// memory_handlers.cpp
core::SharedBundle admit(const RequestContext& context, wire::Bundle& bundle);
void add_segment(const RequestContext& context, const wire::AddSegment& segment);
void add_device_segment(const RequestContext& context, const wire::AddDeviceSegment& segment);
void attach(const RequestContext& context, proto::SegmentId segment);
void reserve(const RequestContext& context, const wire::Pieces& pieces);
void surrender(const RequestContext& context, const wire::Pieces& pieces);
void thin(const RequestContext& context, const wire::Thin& thin);
void seal(const RequestContext& context, const wire::Seal& seal);
void bind(const RequestContext& context, const wire::Bind& bind);
void release(const RequestContext& context, const wire::Release& release);

// route_handlers.cpp
void put(const RequestContext& context, wire::Put& put);
void get(const RequestContext& context, const wire::Get& get);
void open(const RequestContext& context, const wire::Open& open);
void send(const RequestContext& context, wire::Send& send);
void receive(const RequestContext& context, const wire::Receive& receive);
void lease(const RequestContext& context, const wire::Lease& lease);
void settle(const RequestContext& context, const wire::Settle& settle);
void delete_route(const RequestContext& context, const wire::RouteName& route);
void give_back(const RequestContext& context, wire::GiveBack& values);
void issue(const RequestContext& context, wire::Issue& issue);
void watch_pipe(const RequestContext& context, const wire::WatchPipe& watch);

// listing_handlers.cpp
// Without the largest holders, which take a walk over all that is kept.
wire::Stats totals_of(core::Registry& registry);
wire::Activity activity_of(BrokerState& broker);
void report_stats(const RequestContext& context);
void report_activity(const RequestContext& context);
void list_names(const RequestContext& context);
void describe_name(const RequestContext& context, const std::string& name);
void list_routes(const RequestContext& context, const std::string& name);
void list_holders(const RequestContext& context, const std::string& storages);

}  // namespace tensorbus::server
