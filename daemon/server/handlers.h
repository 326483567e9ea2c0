#pragma once

#include <functional>

#include "daemon/core/registry.h"
#include "daemon/restart/journal.h"
#include "daemon/restart/lineage.h"
#include "daemon/server/mailroom.h"
#include "daemon/server/session.h"
#include "proto/tensorbus.pb.h"

// Handlers check a request and hand it to the core. They throw as the core does.
namespace tensorbus::server {

// What the handlers work on.
struct Broker {
  core::Registry& registry;
  Mailroom& mailroom;
  Complaints& complaints;
  const restart::Lineage& lineage;
  const restart::Journal::Answers& earlier_answers;
  // Starts serving a forked child's socket, and returns its peer. Throws Error.
  std::function<core::PeerId(proto::SharedFd)> serve_child;
};

// One request's circumstances.
struct Context {
  Broker& broker;
  Session& session;
  core::Call call;
  core::Time now;
  proto::SharedFd descriptor;  // Null if none came with the request.
  proto::Id128 token;

  [[nodiscard]] core::Registry& registry() const { return broker.registry; }
  [[nodiscard]] core::HandleKey key(proto::HandleId handle) const { return {call.peer, handle}; }
  void answer(std::uint64_t number = 0) const { broker.mailroom.answer(call, number); }
};

// dispatch.cpp
// Whether the answer could be wrong while other clients' earlier requests lie unread.
bool must_catch_up(Broker& broker, core::PeerId peer, const wire::Request& request);
// Refusals are answered here. Only ProtocolError gets out.
void dispatch(const Context& context, wire::Request& request);

// peer_handlers.cpp
void greet(const Context& context, const wire::Hello& hello);
void rejoin(const Context& context, const wire::Rejoin& rejoin);
void rename(const Context& context, const wire::Process& process);
void bequeath(const Context& context, const std::string& storages);
void fork(const Context& context, const wire::Fork& fork);

// memory_handlers.cpp
core::SharedBundle admit(const Context& context, wire::Bundle& bundle);
void add_segment(const Context& context, const wire::AddSegment& segment);
void add_device_segment(const Context& context, const wire::AddDeviceSegment& segment);
void attach(const Context& context, proto::SegmentId segment);
void reserve(const Context& context, const wire::Pieces& pieces);
void surrender(const Context& context, const wire::Pieces& pieces);
void seal(const Context& context, const wire::Seal& seal);
void bind(const Context& context, const wire::Bind& bind);
void release(const Context& context, const wire::Release& release);

// route_handlers.cpp
void put(const Context& context, wire::Put& put);
void delete_name(const Context& context, const std::string& name);
void get(const Context& context, const wire::Get& get);
void open(const Context& context, const wire::Open& open);
void give_back(const Context& context, wire::GiveBack& values);
void issue(const Context& context, wire::Issue& issue);
void redeem(const Context& context, const wire::Token& token);

// listing_handlers.cpp
// Without the largest holders, which take a walk over all that is kept.
wire::Stats totals_of(core::Registry& registry);
wire::Activity activity_of(const Broker& broker);
void report_stats(const Context& context);
void report_activity(const Context& context);
void list_names(const Context& context);
void list_holders(const Context& context, const std::string& storages);

}  // namespace tensorbus::server
