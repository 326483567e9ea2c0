#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/core/outbox.h"
#include "daemon/core/records.pb.h"

namespace tensorbus::core {

// What a run of changes comes to, once later records have replaced earlier ones. Its calls throw
// ProtocolError for records that cannot be true.
struct Snapshot {
  struct Segment {
    journal::Segment record;
    std::vector<journal::Pages> pages;  // Oldest first.
    std::map<PeerId, journal::Mapper> mappers;
  };
  struct Holder {
    std::unordered_map<proto::StorageId, std::pair<proto::StorageSpec, std::uint64_t>, proto::IdHash> holds;
    std::set<DeviceId> seen;
    bool was_seated = false;
  };
  struct Queue {
    struct Entry {
      std::uint64_t bundle;
      PeerId payer;
    };
    journal::Queue record;
    std::deque<Entry> values;
  };

  // It takes the records' contents over.
  void apply(journal::Changes& changes);
  // Cuts each session's lists and strings down to what is left of them. Call it after the last apply().
  void finish();

  journal::Counters counters;
  std::uint64_t last_number = 0;
  std::map<PeerId, std::string> peers;
  std::map<PeerId, Holder> holders;
  std::map<SegmentId, Segment> segments;
  std::map<proto::StorageId, journal::Meta> metas;
  std::unordered_map<std::uint64_t, wire::Bundle> bundles;
  std::map<std::string, journal::Name> names;
  std::map<std::uint64_t, journal::Route> routes;
  std::map<std::uint64_t, journal::Tally> tallies;
  std::map<std::uint64_t, Queue> queues;
  std::map<std::pair<PeerId, HandleId>, journal::Handle> handles;
  std::map<std::uint64_t, journal::Board> boards;
  std::vector<journal::End> ends;
  std::map<proto::TicketToken, journal::Ticket> tickets;
  std::map<PeerId, journal::GraceHold> grace_holds;
  std::map<PeerId, journal::Session> sessions;
  std::map<Call, journal::WaitingCall> calls;
  std::map<PeerId, journal::File> marks;
  std::map<std::uint64_t, journal::File> pipes;

 private:
  void apply_memory(journal::Changes& changes);
  void apply_routes(journal::Changes& changes);
  void apply_departures(const journal::Changes& changes);
};

// Throws "the journal has an impossible <what>".
void check_record(bool is_possible, const char* what);

}  // namespace tensorbus::core
