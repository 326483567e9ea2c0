#include "tests/fuzz/life.h"

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "daemon/journal/records.h"
#include "daemon/journal/restorer.h"
#include "daemon/journal/saver.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::fuzz {

using core::PeerId;
using wire::Request;

server::Reclaimer& reclaimer() {
  static server::Reclaimer only;
  return only;
}

Life::Life() { spdlog::set_level(spdlog::level::off); }

void Life::restore(std::string_view journal, bool is_upgrade) {
  journal::Restorer restored(
      registry, journal, [](const std::string& /*name*/) { return std::make_shared<base::Fd>(); },
      is_upgrade);
  lineage = restored.lineage;
  for (const auto& [ghost, socket] : restored.ghosts) ghosts.push_back(ghost);
  for (server::Session& session : restored.sessions) {
    const PeerId peer = session.peer();
    events.add(sessions.emplace(peer, std::move(session)).first->second);
  }
  for (const core::HandleKey& handle : restored.watched) registry.channels().watch(handle);
  for (auto& [since, call] : restored.waiting_calls) handle(call.first, call.second, nullptr);
}

std::string Life::save() {
  std::string journal = journal::journal_header();
  journal::Saver saver(registry,
                       [&](const journal::Record& record) { journal::append_framed(journal, record); });
  saver.save_lasting(lineage);
  saver.save_rest();
  for (auto& [peer, session] : sessions) saver.save(session);
  return journal;
}

PeerId Life::connect() {
  const PeerId peer = ++lineage.last_peer;
  events.add(sessions.try_emplace(peer, peer, std::make_shared<base::Fd>()).first->second);
  return peer;
}

void Life::handle(PeerId peer, Request& request, const base::SharedFd& descriptor) {
  const auto found = sessions.find(peer);
  if (found == sessions.end()) return;
  server::Session& session = found->second;
  try {
    session.begin_handling(request);
    server::dispatch(
        {broker, session, {peer, request.id()}, now, descriptor, proto::read_id(request.token())}, request);
    session.end_handling(request, now += std::chrono::nanoseconds(1));
  } catch (const proto::ProtocolError&) {
    drop(peer);
  }
  registry.advance(now);
}

void Life::drop(PeerId peer) {
  events.remove(peer);
  registry.drop(peer, now);
  sessions.erase(peer);
}

void Life::drop_everyone() {
  while (!sessions.empty()) drop(sessions.begin()->first);
  for (const PeerId ghost : std::exchange(ghosts, {})) drop(ghost);
  registry.advance(now += core::longest_grace);
}

std::string Life::describe_names() {
  std::string text;
  for (const core::Names::Info& info : registry.names().list()) {
    text += journal::record_of(info.name, info.version, *info.stored).SerializeAsString();
  }
  return text;
}

std::string Life::describe_all() {
  wire::Stats stats = server::totals_of(registry);
  std::uint64_t device_bytes = 0;
  for (const wire::DeviceStats& device : stats.devices())
    device_bytes += device.borrowed_bytes() + device.reserved_bytes();
  stats.clear_devices();
  return fmt::format("{} {} {} {}", describe_names(), device_bytes, stats.SerializeAsString(),
                     server::activity_of(broker).SerializeAsString());
}

}  // namespace tensorbus::fuzz
