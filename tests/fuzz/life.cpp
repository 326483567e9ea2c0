#include "tests/fuzz/life.h"

#include <cstring>

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "daemon/journal/format.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::fuzz {

using core::PeerId;
using wire::Request;

Life::Life() {
  spdlog::set_level(spdlog::level::off);
  broker.broker_id = 1;
  broker.serve_child = [](PeerId /*peer*/, const base::SharedFd& /*socket*/) {
    throw std::logic_error("no socket was sent");
  };
  records = save();
  broker.recorder.set_sink(
      [this](const journal::Changes& changes) { journal::append_framed(records, changes); });
}

void Life::restore(journal::Contents contents) {
  broker.recorder.set_sink(nullptr);
  restoration = broker.restore(std::move(contents),
                               [](const std::string& /*name*/) { return std::make_shared<base::Fd>(); });
  records = save();
  broker.recorder.set_sink(
      [this](const journal::Changes& changes) { journal::append_framed(records, changes); });
}

void Life::resume() {
  for (const core::Call call : broker.resume(std::move(restoration), now)) {
    server::Session* session = broker.sessions.find(call.peer);
    if (session == nullptr) continue;
    Request request = session->take_put_off(call.request).first;
    handle(call.peer, request, nullptr);
  }
}

const std::string& Life::journal() {
  broker.record_changes();
  return records;
}

std::string Life::save() {
  broker.record_changes();
  std::string bytes;
  broker.save([&](const journal::Changes& changes) { journal::append_framed(bytes, changes); });
  return bytes;
}

Life::Events Life::take_events() {
  broker.record_changes();
  Events events_now;
  for (auto& [peer, session] : broker.sessions.all()) {
    if (stalled.contains(peer)) continue;
    std::string output;
    session.flush([&](std::string_view bytes, const base::Fd* /*descriptor*/) {
      output += bytes;
      return std::ssize(bytes);
    });
    for (std::string_view rest = output; !rest.empty();) {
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
  const PeerId peer = broker.new_peer();
  broker.events.add(broker.sessions.add(peer, std::make_shared<base::Fd>()));
  return peer;
}

void Life::handle(PeerId peer, Request& request, const base::SharedFd& descriptor) {
  server::Session* session = broker.sessions.find(peer);
  if (session == nullptr) return;
  try {
    session->begin_handling(request);
    server::dispatch({broker, *session, {peer, request.id()}, now, descriptor}, request);
    session->end_handling(request, now += std::chrono::nanoseconds(1));
  } catch (const proto::ProtocolError&) {
    drop(peer);
  }
  broker.advance(now);
}

void Life::drop(PeerId peer) {
  server::Session& session = *broker.sessions.find(peer);
  session.stop_writing();
  while (const auto batch = session.take_undelivered())
    registry.channels().give_back({peer, batch->source}, batch->bundles);
  broker.events.remove(peer);
  broker.marks.on_hang_up(peer, now);
  broker.sessions.remove(peer);
}

void Life::drop_everyone() {
  while (!broker.sessions.all().empty()) drop(broker.sessions.all().begin()->first);
  // A child with neither a socket nor a mark would stay for good.
  const journal::Contents left = journal::read_contents(save());
  for (const auto& [peer, saved] : left.core.peers) registry.drop(peer, now);
  broker.advance(now += core::longest_grace);
}

std::string Life::describe_names() {
  std::string text;
  for (const core::Names::Info& info : registry.names().list()) {
    std::string content;
    info.stored->bundle->write_storages(content);
    content += info.stored->bundle->nodes + info.stored->bundle->metadata;
    text += fmt::format("{} {} {} {} {}\n", info.name, info.version, info.stored->readonly,
                        info.stored->tag.value_or("(none)"), content);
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
