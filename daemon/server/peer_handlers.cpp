#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "daemon/server/handlers.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {

void greet(const RequestContext& context, const wire::Hello& hello) {
  if (hello.version() == 0) throw proto::ProtocolError("a greeting has no version");
  if (!proto::has_required_features(hello.features()))
    throw base::error(ErrorCode::unavailable, "this client is older than release 0.2. Upgrade tensorbus.");
  context.session.greeted = true;
  rename(context, hello.process());
  wire::Event event;
  wire::Welcome& welcome = *event.mutable_reply()->mutable_welcome();
  welcome.set_version(std::min(hello.version(), proto::protocol_version));
  welcome.set_features(proto::required_features);
  welcome.set_broker_id(context.broker.lineage.broker_id());
  welcome.set_crashes(context.broker.lineage.crashes);
  context.broker.events.reply(context.call, event);
}

void rejoin(const RequestContext& context, const wire::Rejoin& rejoin) {
  const journal::Lineage& lineage = context.broker.lineage;
  if (!lineage.had_before_a_crash(rejoin.first_broker_id())) {
    throw proto::ProtocolError(rejoin.first_broker_id() == lineage.first_broker_id
                                   ? "it was forked when the broker had no descriptor for it"
                                   : "the broker that it had has stopped, and this is another");
  }
  core::Registry& registry = context.registry();
  for (const proto::SegmentId segment : rejoin.lent())
    registry.segments().return_to(context.call.peer, segment);
  for (const proto::SegmentId id : rejoin.mapped()) {
    const std::shared_ptr<core::Segment> segment = registry.segments().inherited(id);
    segment->note_user(context.call.peer);
    segment->note_mapped_by(context.call.peer);
    if (segment->is_borrowed() && !segment->owner()) context.broker.events.owner_gone(context.call.peer, id);
  }
  registry.rejoin(context.call.peer, proto::read_storages(rejoin.storages()));
}

void rename(const RequestContext& context, const wire::Process& process) {
  constexpr std::size_t longest_program = 64;
  std::string description =
      fmt::format("pid {} {}", process.pid(), base::quote(process.program().substr(0, longest_program)));
  spdlog::debug("client {} is {}", context.call.peer, description);
  context.registry().introduce(context.call.peer, std::move(description));
}

void inherit(const RequestContext& context, const std::string& storages) {
  for (core::Hold& hold :
       context.registry().storages().admit(context.call.peer, proto::read_storages(storages))) {
    context.session.inherited.push_back(std::move(hold));
  }
  if (context.session.inherited.size() > proto::max_held_storages)
    throw proto::ProtocolError("a fork has too many storages");
}

void fork(const RequestContext& context, const wire::Fork& fork) {
  const std::vector<core::Hold> inherited = std::exchange(context.session.inherited, {});
  if (context.descriptor && !base::is_unix_stream(*context.descriptor)) {
    throw proto::ProtocolError("a fork came with something other than a Unix stream socket");
  }
  core::PeerId child = 0;
  try {
    if (!context.descriptor)
      throw base::error(ErrorCode::unavailable, "it or the broker is out of file descriptors");
    child = context.broker.serve_child(context.descriptor);
  } catch (const Error& failure) {
    context.broker.warnings.add(
        WarningKind::lost_fork,
        fmt::format(
            "a child of client {} has no connection, so the memory of its {} storages will not be reused: {}",
            context.call.peer, inherited.size(), failure.what()));
    for (const core::Hold& storage : inherited) storage->strand();
    return;
  }
  context.registry().fork(context.call.peer, child, inherited, proto::span_of(fork.handles()));
}

}  // namespace tensorbus::server
