#include "daemon/core/snapshot.h"

#include <algorithm>

#include <fmt/format.h>

#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

template <typename Map>
void put_or_erase(Map& map, typename Map::key_type key, typename Map::mapped_type& record, bool stays) {
  if (stays) {
    map.insert_or_assign(std::move(key), std::move(record));
  } else {
    map.erase(key);
  }
}

// Takes over one record of each kind.
struct Applier {
  void operator()(const records::Counters& news) const {
    using records::Counters;
    for (const auto counter :
         {&Counters::broker_id, &Counters::crashes, &Counters::last_version, &Counters::last_segment,
          &Counters::last_peer, &Counters::last_serial, &Counters::last_pipe}) {
      if (news.*counter != 0) all.counters.*counter = news.*counter;
    }
  }
  void operator()(const records::Peer& peer) const { all.peers[peer.id] = peer; }
  void operator()(const records::Sight& sight) const { all.holders[sight.peer].seen.insert(sight.device); }
  void operator()(const records::SeatedPeer& seated) const { all.holders[seated.peer].was_seated = true; }
  void operator()(const records::Segment& segment) const { all.segments[segment.id].record = segment; }
  void operator()(const records::Pages& pages) const { all.segments[pages.segment].pages.push_back(pages); }
  void operator()(records::Mapper& mapper) const {
    put_or_erase(all.segments[mapper.segment].mappers, mapper.peer, mapper,
                 mapper.is_informed || mapper.pins);
  }
  void operator()(records::Hold& hold) const {
    put_or_erase(all.holders[hold.peer].holds, hold.storage.id, hold, hold.count > 0);
  }
  void operator()(records::Meta& meta) const {
    put_or_erase(all.metas, meta.storage.id, meta, !meta.is_gone);
  }
  void operator()(records::Bundle& bundle) const {
    put_or_erase(all.bundles, numbered(bundle.number), bundle, true);
  }
  void operator()(records::Name& name) const {
    put_or_erase(all.names, name.name, name, name.bundle != 0 || name.maker.peer != 0 || name.evictable);
  }
  void operator()(const records::Route& route) const { all.routes[numbered(route.number)] = route; }
  void operator()(const records::Board& board) const { all.boards[numbered(board.number)] = board; }
  void operator()(const records::Tally& tally) const { all.tallies[tally.route] = tally; }
  void operator()(const records::Queue& queue) const { all.queues[numbered(queue.number)].record = queue; }
  void operator()(const records::Move& move) const {
    using records::Move;
    Snapshot::Queue& queue = all.queues[move.queue];
    if (move.kind == Move::push_back) return queue.values.push_back({move.bundle, move.payer});
    if (move.kind == Move::push_front) return queue.values.push_front({move.bundle, move.payer});
    if (move.kind == Move::clear) return queue.values.clear();
    check_record(move.place < queue.values.size(), "step of a queue");
    queue.values.erase(queue.values.begin() + static_cast<std::ptrdiff_t>(move.place));
    if (move.kind == Move::drop) ++queue.record.dropped;
  }
  void operator()(records::Handle& handle) const {
    put_or_erase(all.handles, {handle.peer, handle.id}, handle, handle.route != 0);
  }
  void operator()(records::Lease& lease) const {
    put_or_erase(all.leases, lease.receive, lease, lease.bundle != 0);
  }
  void operator()(records::TakenRequest& request) const {
    put_or_erase(all.taken_requests, {request.route, request.call}, request, request.worker != 0);
  }
  void operator()(const records::End& end) const { all.ends.push_back(end); }
  void operator()(records::SpentTicket& ticket) const {
    put_or_erase(all.spent_tickets, ticket.token, ticket, ticket.order > 0);
  }
  void operator()(records::Ticket& ticket) const {
    put_or_erase(all.tickets, ticket.token, ticket, ticket.uses > 0);
  }
  void operator()(records::GraceHold& hold) const {
    put_or_erase(all.grace_holds, hold.peer, hold, !hold.storages.empty());
  }
  void operator()(const records::GoneSegment& gone) const { all.segments.erase(gone.id); }
  void operator()(const records::GoneBoard& gone) const { all.boards.erase(gone.number); }
  void operator()(const records::GonePeer& gone) const {
    all.peers.erase(gone.id);
    all.holders.erase(gone.id);
  }

  [[nodiscard]] std::uint64_t numbered(std::uint64_t number) const {
    check_record(number != 0 && number < std::uint64_t{1} << 63, "number");
    all.last_number = std::max(all.last_number, number);
    return number;
  }

  Snapshot& all;
};

}  // namespace

void refuse_record(const char* what) {
  throw proto::ProtocolError(fmt::format("the journal has an impossible {}", what));
}

void Snapshot::apply(records::Record record) { std::visit(Applier{*this}, record); }

}  // namespace tensorbus::core
