#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/core/records.h"

namespace tensorbus::core {

// What a run of records comes to, once later ones have replaced earlier ones.
struct Snapshot {
  struct Segment {
    records::Segment record;
    std::vector<records::Pages> pages;  // Oldest first.
    std::map<PeerId, records::Mapper> mappers;
  };
  struct Holder {
    std::unordered_map<proto::StorageId, records::Hold, proto::IdHash> holds;
    std::set<DeviceId> seen;
    bool was_seated = false;
  };
  struct Queue {
    struct Entry {
      std::uint64_t bundle;
      PeerId payer;
    };
    records::Queue record;
    std::deque<Entry> values;
  };

  // Throws ProtocolError for a record that cannot be true.
  void apply(records::Record record);

  records::Counters counters;
  std::uint64_t last_number = 0;
  std::map<PeerId, records::Peer> peers;
  std::map<PeerId, Holder> holders;
  std::map<SegmentId, Segment> segments;
  std::map<proto::StorageId, records::Meta> metas;
  std::unordered_map<std::uint64_t, records::Bundle> bundles;
  std::map<std::string, records::Name> names;
  std::map<std::uint64_t, records::Route> routes;
  std::map<std::uint64_t, records::Tally> tallies;
  std::map<std::uint64_t, Queue> queues;
  std::map<std::pair<PeerId, HandleId>, records::Handle> handles;
  std::map<Call, records::Lease> leases;
  std::map<std::pair<std::uint64_t, proto::CallKey>, records::TakenRequest> taken_requests;
  std::map<std::uint64_t, records::Board> boards;
  std::vector<records::End> ends;
  std::map<proto::TicketToken, records::Ticket> tickets;
  std::map<proto::TicketToken, records::SpentTicket> spent_tickets;
  std::map<PeerId, records::GraceHold> grace_holds;
};

// Throws "the journal has an impossible <what>".
[[noreturn]] void refuse_record(const char* what);
inline void check_record(bool is_possible, const char* what) {
  if (!is_possible) refuse_record(what);
}

}  // namespace tensorbus::core
