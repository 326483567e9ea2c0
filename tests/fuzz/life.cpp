#include "tests/fuzz/life.h"

#include <cstring>

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "daemon/journal/format.h"
#include "daemon/server/handover.h"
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
  server::Handover restored(
      registry, journal, [](const std::string& /*name*/) { return std::make_shared<base::Fd>(); },
      is_upgrade);
  lineage = restored.lineage;
  for (const auto& [ghost, socket] : restored.ghosts) ghosts.push_back(ghost);
  for (server::Session& session : restored.sessions) {
    const PeerId peer = session.peer();
    events.add(sessions.emplace(peer, std::move(session)).first->second);
  }
  for (const core::HandleKey& handle : restored.restorer.watched) registry.channels().watch(handle);
  for (auto& [since, call] : restored.waiting_calls) handle(call.first, call.second, nullptr);
}

std::string Life::save() {
  std::string bytes = journal::journal_header();
  std::vector<server::Session*> all;
  all.reserve(sessions.size());
  for (auto& [peer, session] : sessions) all.push_back(&session);
  server::save_for_upgrade(registry, lineage, all,
                           [&](const journal::Record& record) { journal::append_framed(bytes, record); });
  return bytes;
}

Life::Events Life::take_events() {
  Events events_now;
  for (auto& [peer, session] : sessions) {
    // No socket takes a session's output, so all of it is in the session's record.
    std::string output;
    core::Saver saver([&](const journal::Record& record) { output = record.session().unwritten(); }, true);
    session.save(saver, [](const base::Fd& /*file*/) { return ""; });
    const std::size_t taken = std::exchange(taken_bytes[peer], output.size());
    for (std::string_view rest = std::string_view(output).substr(taken); !rest.empty();) {
      proto::FrameHeader header{};
      std::memcpy(&header, rest.data(), sizeof header);
      wire::Event event;
      event.ParseFromArray(rest.data() + sizeof header, static_cast<int>(header.payload_bytes));
      rest.remove_prefix(sizeof header + header.payload_bytes);
      // Storages that go together are freed in no order.
      for (const std::uint64_t offset : event.freed().offset())
        events_now.emplace(peer, fmt::format("freed at {}", offset));
      if (!event.has_freed()) events_now.emplace(peer, event.SerializeAsString());
    }
  }
  return events_now;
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
    text += core::record_of(info.name, info.version, *info.stored).SerializeAsString();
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
