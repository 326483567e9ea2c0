#include "base/errors.h"
#include "daemon/server/handlers.h"
#include "proto/bundle.h"
#include "proto/names.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {
namespace {

using proto::ProtocolError;
using wire::Request;

proto::TicketToken token_of(const wire::Token& token) { return {token.high(), token.low()}; }

void handle_notice(const RequestContext& context, Request& request) {
  core::Registry& registry = context.registry();
  const core::PeerId peer = context.call.peer;
  switch (request.body_case()) {
    case Request::kSend:
      return send(context, *request.mutable_send());
    case Request::kNudge:
      return;  // The audit has come before.
    case Request::kGiveUpCredit:
      return registry.channels().give_up_credit(context.key(request.give_up_credit().handle()),
                                                request.give_up_credit().board());
    case Request::kIssue:
      return issue(context, *request.mutable_issue());
    case Request::kRelease:
      return release(context, request.release());
    case Request::kGiveBack:
      return give_back(context, *request.mutable_give_back());
    case Request::kWithdraw:
      return registry.channels().withdraw(context.key(request.withdraw().handle()),
                                          request.withdraw().call());
    case Request::kSettle:
      return settle(context, request.settle());
    case Request::kFinish:
      return registry.channels().finish(context.key(request.finish()), true);
    case Request::kCancel:
      context.session.forbid_wait(request.cancel());
      return registry.cancel({peer, request.cancel()});
    case Request::kClose:
      return registry.channels().close(context.key(request.close()));
    case Request::kWatch:
      return registry.channels().watch(context.key(request.watch()));
    case Request::kSurrender:
      return surrender(context, request.surrender());
    case Request::kDisown:
      return registry.segments().disown(peer, request.disown());
    case Request::kForgetSegment:
      return registry.segments().unshare(peer, request.forget_segment());
    case Request::kInherit:
      return inherit(context, request.inherit());
    case Request::kFork:
      return fork(context, request.fork());
    case Request::kRename:
      return rename(context, request.rename());
    case Request::kSee:
      return registry.storages().note_device(peer, proto::read_id(request.see()));
    case Request::kAskToTrim:
      return registry.segments().report_full_device(context.now);
    case Request::kWatchPunches:
      return registry.segments().report_punches(peer, request.watch_punches());
    default:
      throw ProtocolError("a request without an id is no known notice");
  }
}

void handle_call(const RequestContext& context, Request& request) {
  core::Registry& registry = context.registry();
  switch (request.body_case()) {
    case Request::kReceive:
      return receive(context, request.receive());
    case Request::kLease:
      return lease(context, request.lease());
    case Request::kDepth:
      return context.answer(registry.channels().depth(context.key(request.depth())));
    case Request::kOpenLane:
      context.check_has_descriptor("a lane");
      return context.answer(
          registry.channels().open_lane(context.key(request.open_lane()), context.descriptor));
    case Request::kAwaitRoom:
      if (request.await_room().wait()) context.check_may_wait();
      return registry.channels().await_room(context.call, request.await_room().handle(),
                                            request.await_room().wait());
    case Request::kHello:
      return greet(context, request.hello());
    case Request::kPing:
    case Request::kSync:
      return context.answer();
    case Request::kAddSegment:
      return add_segment(context, request.add_segment());
    case Request::kAddDeviceSegment:
      return add_device_segment(context, request.add_device_segment());
    case Request::kAttach:
      return attach(context, request.attach());
    case Request::kReserve:
      return reserve(context, request.reserve());
    case Request::kThin:
      return thin(context, request.thin());
    case Request::kSeal:
      return seal(context, request.seal());
    case Request::kBind:
      return bind(context, request.bind());
    case Request::kPut:
      return put(context, *request.mutable_put());
    case Request::kGet:
      return get(context, request.get());
    case Request::kDeleteName:
      registry.names().remove(proto::checked_name(request.delete_name()));
      return context.answer();
    case Request::kOpen:
      return open(context, request.open());
    case Request::kFinish:
      registry.channels().finish(context.key(request.finish()));
      return context.answer();
    case Request::kDeleteChannel:
      registry.channels().remove(RouteKind::channel, proto::checked_name(request.delete_channel()));
      return context.answer();
    case Request::kDeleteRoute:
      return delete_route(context, request.delete_route());
    case Request::kListRoutes:
      return list_routes(context, request.list_routes());
    case Request::kIssue:
      issue(context, *request.mutable_issue());
      return context.answer();
    case Request::kRedeem:
      return registry.tickets().redeem(context.call, token_of(request.redeem()));
    case Request::kWatchPipe:
      return watch_pipe(context, request.watch_pipe());
    case Request::kRevoke:
      return context.answer(registry.tickets().revoke(token_of(request.revoke())) ? 1 : 0);
    case Request::kStats:
      return report_stats(context);
    case Request::kActivity:
      return report_activity(context);
    case Request::kListNames:
      return list_names(context);
    case Request::kDescribeName:
      return describe_name(context, proto::checked_name(request.describe_name()));
    case Request::kListHolders:
      return list_holders(context, request.list_holders());
    default:
      throw base::error(ErrorCode::unavailable, "this broker does not know that call. Upgrade tensorbusd.");
  }
}

}  // namespace

void RequestContext::check_may_wait() const {
  if (session.open_calls() <= proto::max_waiting_calls) return;
  throw base::error(ErrorCode::unavailable, "a process may have at most {} calls waiting",
                    proto::max_waiting_calls);
}

void RequestContext::check_has_descriptor(std::string_view what) const {
  if (descriptor) return;
  throw base::error(
      ErrorCode::unavailable,
      "the broker got no file descriptor with {}. If it has run out of them, raise its limit on "
      "open files.",
      what);
}

bool needs_all_clients_read(BrokerState& broker, core::PeerId peer, const Request& request) {
  const core::Channels& channels = broker.registry.channels();
  switch (request.body_case()) {
    case Request::kReceive:
      return channels.may_have_requests({peer, request.receive().handle()}) ||
             (!request.receive().wait() && !channels.has_values({peer, request.receive().handle()}));
    case Request::kLease:
      return !request.lease().wait() && !channels.has_values({peer, request.lease().handle()});
    case Request::kGet:
      return request.get().create() && !request.get().wait();  // The maker may have died.
    case Request::kRedeem:
      return !broker.registry.tickets().contains(token_of(request.redeem()));
    case Request::kRevoke:
      return !broker.registry.tickets().contains(token_of(request.revoke()));
    case Request::kOpen:
    case Request::kFinish:
    case Request::kDeleteChannel:
    case Request::kDeleteRoute:
    case Request::kListRoutes:
    case Request::kDepth:
    case Request::kStats:
    case Request::kActivity:
    case Request::kListNames:
    case Request::kListHolders:
    case Request::kSync:
      return true;
    default:
      return false;
  }
}

void dispatch(const RequestContext& context, Request& request) {
  if (context.session.greeted == request.has_hello()) throw ProtocolError("a greeting comes first, and once");
  try {
    if (request.id() == 0) return handle_notice(context, request);
    handle_call(context, request);
  } catch (const core::UncountedStorage& damage) {
    context.broker.events.report_damage(fmt::format("client {}: {}", context.call.peer, damage.what()));
    if (request.id() != 0) context.broker.events.refuse(context.call, damage);
    if (request.has_send())
      context.registry().channels().refuse_send(context.key(request.send().handle()),
                                                request.send().bundle().metadata(), damage);
  } catch (const Error& refusal) {
    if (request.id() == 0) throw ProtocolError(refusal.what());
    context.broker.events.refuse(context.call, refusal);
  }
}

}  // namespace tensorbus::server
