#include "daemon/server/handover.h"

#include "daemon/journal/format.h"
#include "daemon/store/inheritance.h"

namespace tensorbus::server {
namespace {

using store::FileKind;

std::string socket_name(core::PeerId peer) { return store::file_name(FileKind::client, peer); }

// A staged segment has another name, because it is not in the store.
std::string segment_name(core::SegmentId segment, proto::SegmentState state) {
  return store::file_name(state == proto::SegmentState::staged ? FileKind::staged_segment : FileKind::segment,
                          segment);
}

void save(const core::Registry& registry, const journal::Lineage& lineage, core::Saver& saver) {
  const auto& [first_broker_id, crashes, last_peer] = lineage;
  saver.counters().set_first_broker_id(first_broker_id);
  saver.counters().set_crashes(crashes);
  saver.counters().set_last_peer(last_peer);
  registry.save(saver);
  saver.finish();
}

}  // namespace

void save_lasting(const core::Registry& registry, const journal::Lineage& lineage,
                  const core::Saver::Sink& sink) {
  core::Saver saver(sink, false);
  save(registry, lineage, saver);
}

std::map<std::string, int> save_for_upgrade(core::Registry& registry, const journal::Lineage& lineage,
                                            std::span<Session* const> sessions,
                                            const core::Saver::Sink& sink) {
  core::Saver saver(sink, true);
  save(registry, lineage, saver);
  // A descriptor has one name, and so one owner, however many sessions are to be sent it.
  std::map<int, std::string> names;
  registry.segments().visit([&](const core::Segment& segment) {
    if (const auto& file = segment.file().descriptor)
      names.emplace(file->get(), segment_name(segment.id(), segment.file().state));
  });
  for (Session* session : sessions) {
    names.emplace(session->socket(), socket_name(session->peer()));
    session->save(saver, [&](const base::Fd& file) {
      const auto number = static_cast<std::uint64_t>(file.get());
      return names.try_emplace(file.get(), store::file_name(FileKind::in_transit, number)).first->second;
    });
  }
  std::map<std::string, int> files;
  for (const auto& [number, name] : names) files.emplace(name, number);
  return files;
}

Handover::Handover(core::Registry& registry, std::string_view bytes, const Files& files, bool is_upgrade)
    : restorer{journal::read_snapshot(bytes),
               is_upgrade,
               registry.accounts(),
               registry.storages(),
               [&](core::PeerId peer) { return files(socket_name(peer)) != nullptr; },
               [&](core::SegmentId segment, proto::SegmentState state) {
                 return files(segment_name(segment, state));
               }} {
  journal::Start& counters = restorer.saved.counters;
  if (!is_upgrade) counters.set_crashes(counters.crashes() + 1);
  lineage = {counters.first_broker_id(), counters.crashes(), counters.last_peer()};
  registry.restore(restorer);
  for (const core::PeerId ghost : restorer.ghosts) ghosts.emplace(ghost, files(socket_name(ghost)));

  const auto file_named = [&](const std::string& name) {
    base::SharedFd file = files(name);
    core::check_record(file != nullptr, "descriptor");
    return file;
  };
  for (journal::Record& record : restorer.handed_over(journal::Record::kSession)) {
    journal::Session& saved = *record.mutable_session();
    Session& session = sessions.emplace_back(saved.peer(), file_named(socket_name(saved.peer())));
    session.restore(saved, restorer, file_named);
    if (session.expelled) continue;
    for (journal::Session::WaitingCall& call : *saved.mutable_waiting())
      waiting_calls.emplace(call.since_ns(), std::pair(saved.peer(), std::move(*call.mutable_request())));
  }
  // They refer to `files`, which ends with this call.
  restorer.has_socket = nullptr;
  restorer.segment_file = nullptr;
}

}  // namespace tensorbus::server
