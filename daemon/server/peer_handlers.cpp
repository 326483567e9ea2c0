#include <sys/socket.h>

#include <spdlog/spdlog.h>

#include "daemon/server/handlers.h"
#include "proto/bundle.h"
#include "proto/errors.h"

namespace tensorbus::server {
namespace {

bool has_option(const proto::Fd& socket, int option, int expected) {
  int value = 0;
  socklen_t size = sizeof value;
  return getsockopt(socket.get(), SOL_SOCKET, option, &value, &size) == 0 && value == expected;
}

}  // namespace

void greet(const Context& context, const wire::Hello& hello) {
  if (hello.version() == 0) throw proto::ProtocolError("a greeting has no version");
  context.session.greeted = true;
  rename(context, hello.process());
  if ((hello.features() & proto::feature_meta) == 0)
    context.registry().storages().keep_sizes_fixed(context.call.peer);
  wire::Event event;
  wire::Welcome& welcome = *event.mutable_reply()->mutable_welcome();
  welcome.set_version(std::min(hello.version(), proto::protocol_version));
  welcome.set_features(hello.features() & proto::all_features);
  welcome.set_broker_id(context.broker.id);
  context.broker.mailroom.reply(context.call, event);
}

void rename(const Context& context, const wire::Process& process) {
  constexpr std::size_t longest_program = 64;
  std::string description =
      fmt::format("pid {} {:?}", process.pid(), process.program().substr(0, longest_program));
  spdlog::debug("client {} is {}", context.call.peer, description);
  context.registry().introduce(context.call.peer, std::move(description));
}

void bequeath(const Context& context, const std::string& storages) {
  for (core::Hold& hold :
       context.registry().storages().admit(context.call.peer, proto::read_storages(storages))) {
    context.session.bequest.push_back(std::move(hold));
  }
}

void fork(const Context& context, const wire::Fork& fork) {
  const std::vector<core::Hold> bequest = std::exchange(context.session.bequest, {});
  if (!context.descriptor) {
    spdlog::warn(
        "client {} forked when it or the broker was out of file descriptors, so the memory of its {} "
        "storages will not be reused",
        context.call.peer, bequest.size());
    for (const core::Hold& storage : bequest) storage->strand();
    return;
  }
  if (!has_option(*context.descriptor, SO_DOMAIN, AF_UNIX) ||
      !has_option(*context.descriptor, SO_TYPE, SOCK_STREAM)) {
    throw proto::ProtocolError("a fork came with something other than a Unix stream socket");
  }
  const core::PeerId child = context.broker.serve_child(context.descriptor);
  context.registry().fork(context.call.peer, child, bequest, proto::span_of(fork.handles()));
}

}  // namespace tensorbus::server
