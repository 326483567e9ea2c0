#include "base/errors.h"
#include "daemon/server/handlers.h"
#include "proto/names.h"

namespace tensorbus::server {
namespace {

template <typename Message>
std::optional<std::string> tag_of(const Message& message) {
  if (!message.has_tag()) return std::nullopt;
  return proto::checked_tag(message.tag());
}

std::optional<std::chrono::milliseconds> duration_of(bool present, std::uint64_t milliseconds) {
  constexpr std::chrono::milliseconds as_good_as_endless = std::chrono::years(100);
  if (!present || milliseconds > static_cast<std::uint64_t>(as_good_as_endless.count())) return std::nullopt;
  return std::chrono::milliseconds(milliseconds);
}

core::Channels::Opened open_handle(core::Channels& channels, core::HandleKey key, const wire::Open& open) {
  const std::string name = proto::checked_name(open.name());
  const auto capacity = open.has_capacity() ? std::optional(open.capacity()) : std::nullopt;
  switch (open.role()) {
    case wire::Open::CHANNEL:
      return channels.open_channel(key, name, capacity,
                                   open.has_rejoin() ? std::optional(open.rejoin()) : std::nullopt);
    case wire::Open::OWNER:
      return channels.open_owned(key, name, capacity);
    case wire::Open::PUBLISHER:
      channels.open_publisher(key, name);
      return {0, 0};
    case wire::Open::SUBSCRIBER:
      channels.subscribe(key, name, open.capacity(), open.drop_oldest());
      return {open.capacity(), 0};
    case wire::Open::WORKER:
      return channels.open_worker(key, name, capacity);
    case wire::Open::INBOX:
      return channels.open_inbox(key, name);
    case wire::Open::CALLER:
      return channels.open_caller(key, open.inbox());
    case wire::Open::ANSWERER:
      return channels.open_answerer(key, open.inbox());
    default:
      throw base::invalid("a handle cannot have role {}", static_cast<int>(open.role()));
  }
}

}  // namespace

void put(const RequestContext& context, wire::Put& put) {
  // Ahead of any refusal, as in bind().
  core::SharedBundle bundle = admit(context, *put.mutable_bundle());
  context.registry().names().put(
      context.call, proto::checked_name(put.name()),
      {std::move(bundle), put.readonly(), tag_of(put), put.evictable(), proto::checked_cache(put.cache())},
      {put.claim(), put.newer_than()}, context.now);
}

void get(const RequestContext& context, const wire::Get& get) {
  if (get.wait()) context.check_may_wait();
  context.registry().names().get(
      context.call, proto::checked_name(get.name()),
      {get.newer_than(), tag_of(get), get.create(), get.wait(), get.on_any_device()}, context.now);
}

void open(const RequestContext& context, const wire::Open& open) {
  const core::Channels::Opened opened =
      open_handle(context.registry().channels(), context.key(open.handle()), open);
  wire::Event event;
  event.mutable_reply()->set_number(opened.capacity);
  event.mutable_reply()->set_serial(opened.serial);
  context.broker.events.reply(context.call, event);
}

void send(const RequestContext& context, wire::Send& send) {
  context.registry().channels().send(context.key(send.handle()), admit(context, *send.mutable_bundle()));
}

void receive(const RequestContext& context, const wire::Receive& receive) {
  if (receive.wait()) context.check_may_wait();
  core::Channels& channels = context.registry().channels();
  if (receive.has_wish())
    channels.seat_receiver(context.key(receive.handle()),
                           {receive.wish().board(), receive.wish().known_lanes()});
  channels.receive(context.call, receive.handle(), receive.most(), receive.wait());
}

void lease(const RequestContext& context, const wire::Lease& lease) {
  if (lease.most_attempts() == 0) throw base::invalid("a lease needs at least one attempt");
  if (lease.wait()) context.check_may_wait();
  context.registry().channels().receive(context.call, lease.handle(), 1, lease.wait(), lease.most_attempts());
}

void settle(const RequestContext& context, const wire::Settle& settle) {
  if (!wire::Settle::Outcome_IsValid(settle.outcome())) throw base::invalid("a lease has no such outcome");
  context.registry().channels().settle(context.key(settle.handle()), settle.lease(),
                                       static_cast<core::Channels::Outcome>(settle.outcome()));
}

void delete_route(const RequestContext& context, const wire::RouteName& route) {
  if (route.kind() > static_cast<std::uint32_t>(RouteKind::service))
    throw base::invalid("only a channel, a topic or a service can be deleted");
  context.registry().channels().remove(static_cast<RouteKind>(route.kind()),
                                       proto::checked_name(route.name()));
  context.answer();
}

void give_back(const RequestContext& context, wire::GiveBack& values) {
  context.registry().channels().check_may_give_back(context.key(values.handle()));
  std::vector<core::SharedBundle> bundles;
  for (wire::Bundle& bundle : *values.mutable_bundles()) bundles.push_back(admit(context, bundle));
  context.registry().channels().give_back(context.key(values.handle()), bundles);
}

void issue(const RequestContext& context, wire::Issue& issue) {
  const Pipes& pipes = context.broker.pipes;
  const core::Tickets::Terms terms{issue.uses(),
                                   duration_of(issue.has_ttl_ms(), issue.ttl_ms()),
                                   duration_of(issue.has_linger_ms(), issue.linger_ms()),
                                   context.call.request != 0,
                                   pipes.contains(issue.pipe()) ? issue.pipe() : 0,
                                   issue.lasts_while_held()};
  core::SharedBundle bundle = admit(context, *issue.mutable_bundle());
  if (pipes.has_lost_its_readers(issue.pipe())) return;
  context.registry().tickets().issue(context.call.peer, {issue.token().high(), issue.token().low()},
                                     std::move(bundle), terms, context.now);
}

void watch_pipe(const RequestContext& context, const wire::WatchPipe& watch) {
  context.check_has_descriptor("a pipe");
  context.answer(context.broker.pipes.add(context.descriptor, watch.socket(), context.now));
}

}  // namespace tensorbus::server
