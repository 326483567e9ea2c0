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
  if (context.descriptor) {
    Marks::check(*context.descriptor);
    context.broker.marks.add(context.call.peer, context.descriptor);
  }
  context.session.greeted = true;
  rename(context, hello.process());
  wire::Event event;
  wire::Welcome& welcome = *event.mutable_reply()->mutable_welcome();
  welcome.set_version(std::min(hello.version(), proto::protocol_version));
  welcome.set_features(proto::required_features);
  welcome.set_broker_id(context.broker.broker_id);
  welcome.set_lanes_after(context.registry().channels().boards().options().after_values);
  context.broker.events.reply(context.call, event);
}

void rename(const RequestContext& context, const wire::Process& process) {
  const std::string label = process.label().substr(0, proto::max_label_bytes);
  const std::string description = fmt::format("pid {} {}", process.pid(), base::quote(label));
  spdlog::debug("client {} is {}", context.call.peer, description);
  ucred credentials{};
  socklen_t bytes = sizeof credentials;
  getsockopt(context.session.socket(), SOL_SOCKET, SO_PEERCRED, &credentials, &bytes);
  context.registry().peers().introduce(
      {context.call.peer, description, label, process.pid(), credentials.uid});
}

void inherit(const RequestContext& context, const std::string& storages) {
  if (context.descriptor) Marks::check(*context.descriptor);
  core::Storages& known = context.registry().storages();
  std::vector<proto::StorageSpec> specs = proto::read_storages(storages);
  // One storage from a damaged board must not cost the child all the others.
  if (known.was_seated(context.call.peer)) {
    std::erase_if(specs, [&](const auto& spec) { return !known.can_admit(context.call.peer, {&spec, 1}); });
  }
  std::string table;
  for (const proto::StorageSpec& spec : specs) proto::append_storage(table, spec);
  context.session.add_for_child(known.admit(context.call.peer, specs), table, context.descriptor);
}

void fork(const RequestContext& context, const wire::Fork& fork) {
  const Session::ForChild given = context.session.take_for_child();
  if (context.descriptor && !base::is_unix_stream(*context.descriptor)) {
    throw proto::ProtocolError("a fork came with something other than a Unix stream socket");
  }
  BrokerState& broker = context.broker;
  const core::PeerId child = broker.new_peer();
  bool is_served = true;
  try {
    if (!context.descriptor)
      throw base::error(ErrorCode::unavailable, "it or the broker is out of file descriptors");
    broker.serve_child(child, context.descriptor);
  } catch (const Error& failure) {
    is_served = false;
    broker.warnings.add(
        WarningKind::lost_fork,
        fmt::format("a child of client {} has no connection, and keeps its {} storages {}: {}",
                    context.call.peer, given.storages.size(), given.mark ? "until it ends" : "for good",
                    failure.what()));
    if (given.storages.empty()) return;
  }
  if (given.mark) broker.marks.add(child, given.mark);
  context.registry().fork(context.call.peer, child, given.storages,
                          is_served ? proto::span_of(fork.handles()) : std::span<const proto::HandleId>());
  if (!is_served) broker.marks.keep_without_socket(child, context.now);
}

}  // namespace tensorbus::server
