#include "daemon/core/snapshot.h"

#include <algorithm>

#include <fmt/format.h>

#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

template <typename Map>
void put_or_erase(Map& map, const typename Map::key_type& key, typename Map::mapped_type& record,
                  bool stays) {
  if (stays) {
    map[key].Swap(&record);
  } else {
    map.erase(key);
  }
}

void erase_front(std::string& bytes, std::uint64_t count) { bytes.erase(0, count); }

template <typename Entry>
void erase_front(google::protobuf::RepeatedPtrField<Entry>& list, std::uint64_t count) {
  list.DeleteSubrange(0, static_cast<int>(count));
}

// With `lazily` it waits until half can go, so that a long backlog is not moved for each write.
template <typename Sequence>
void keep_last(Sequence& sequence, std::uint64_t count, bool lazily) {
  const auto size = static_cast<std::uint64_t>(sequence.size());
  check_record(count <= size, "session");
  if (!lazily || count <= size / 2) erase_front(sequence, size - count);
}

void keep_what_is_left(journal::Session& session, bool lazily) {
  keep_last(*session.mutable_unhandled(), session.unhandled_count(), lazily);
  keep_last(*session.mutable_unwritten(), session.unwritten_count(), lazily);
  keep_last(*session.mutable_attachments(), session.attachments_count(), lazily);
  keep_last(*session.mutable_undelivered(), session.undelivered_count(), lazily);
  keep_last(*session.mutable_for_child(), session.for_child_count(), lazily);
}

void apply_session(journal::Session& known, journal::Session& news) {
  const auto put_behind = [](std::string& earlier, std::string& later) { later.swap(earlier.append(later)); };
  const auto list_behind = [](auto& earlier, auto& later) {
    earlier.MergeFrom(later);
    later.Swap(&earlier);
  };
  put_behind(*known.mutable_unhandled(), *news.mutable_unhandled());
  put_behind(*known.mutable_unwritten(), *news.mutable_unwritten());
  put_behind(*known.mutable_for_child(), *news.mutable_for_child());
  list_behind(*known.mutable_attachments(), *news.mutable_attachments());
  list_behind(*known.mutable_undelivered(), *news.mutable_undelivered());
  known.Swap(&news);
  keep_what_is_left(known, true);
}

void apply_move(Snapshot::Queue& queue, const journal::Move& move) {
  using journal::Move;
  if (move.kind() == Move::PUSH_BACK) return queue.values.push_back({move.bundle(), move.payer()});
  if (move.kind() == Move::PUSH_FRONT) return queue.values.push_front({move.bundle(), move.payer()});
  if (move.kind() == Move::CLEAR) return queue.values.clear();
  check_record(!queue.values.empty(), "step of a queue");
  queue.values.pop_front();
  if (move.kind() == Move::DROP) queue.record.set_dropped(queue.record.dropped() + 1);
}

}  // namespace

void check_record(bool is_possible, const char* what) {
  if (!is_possible) throw proto::ProtocolError(fmt::format("the journal has an impossible {}", what));
}

void Snapshot::apply(journal::Changes& changes) {
  counters.MergeFrom(changes.counters());
  for (const journal::Peer& peer : changes.peers()) peers[peer.id()] = peer.description();
  apply_memory(changes);
  apply_routes(changes);
  for (journal::Session& session : *changes.mutable_sessions())
    apply_session(sessions[session.peer()], session);
  for (journal::WaitingCall& call : *changes.mutable_calls())
    put_or_erase(calls, {call.peer(), call.id()}, call, !call.request().empty());
  for (journal::File& mark : *changes.mutable_marks())
    put_or_erase(marks, mark.number(), mark, !mark.name().empty());
  for (journal::File& pipe : *changes.mutable_pipes())
    put_or_erase(pipes, pipe.number(), pipe, !pipe.name().empty());
  apply_departures(changes);
}

void Snapshot::apply_memory(journal::Changes& changes) {
  for (const journal::Sight& sight : changes.sights())
    holders[sight.peer()].seen.insert(proto::read_id(sight.device()));
  for (const PeerId peer : changes.seated_peers()) holders[peer].was_seated = true;
  for (const journal::Segment& segment : changes.segments()) segments[segment.id()].record = segment;
  for (const journal::Pages& pages : changes.pages()) segments[pages.segment()].pages.push_back(pages);
  for (journal::Mapper& mapper : *changes.mutable_mappers())
    put_or_erase(segments[mapper.segment()].mappers, mapper.peer(), mapper,
                 mapper.is_informed() || mapper.pins());
  for (const journal::Hold& hold : changes.holds()) {
    const proto::StorageSpec spec = proto::read_storage(hold.storage());
    auto& holds = holders[hold.peer()].holds;
    if (hold.count() > 0) {
      holds[spec.id] = {spec, hold.count()};
    } else {
      holds.erase(spec.id);
    }
  }
  for (journal::Meta& meta : *changes.mutable_metas())
    put_or_erase(metas, proto::read_storage(meta.storage()).id, meta, !meta.is_gone());
  for (journal::GraceHold& hold : *changes.mutable_grace_holds())
    put_or_erase(grace_holds, hold.peer(), hold, !hold.storages().empty());
}

void Snapshot::apply_routes(journal::Changes& changes) {
  const auto numbered = [this](std::uint64_t number) {
    check_record(number != 0 && number < std::uint64_t{1} << 63, "number");
    last_number = std::max(last_number, number);
    return number;
  };
  for (journal::Bundle& bundle : *changes.mutable_bundles())
    bundles[numbered(bundle.number())].Swap(bundle.mutable_content());
  for (journal::Name& name : *changes.mutable_names())
    put_or_erase(names, std::string(name.name()), name, name.bundle() != 0 || name.maker() != 0);
  for (const journal::Route& route : changes.routes()) routes[numbered(route.number())] = route;
  for (const journal::Tally& tally : changes.tallies()) tallies[tally.route()] = tally;
  for (const journal::Queue& queue : changes.queues()) queues[numbered(queue.number())].record = queue;
  for (const journal::Move& move : changes.moves()) apply_move(queues[move.queue()], move);
  for (journal::Handle& handle : *changes.mutable_handles())
    put_or_erase(handles, {handle.peer(), handle.id()}, handle, handle.route() != 0);
  for (const journal::Board& board : changes.boards()) boards[numbered(board.number())] = board;
  ends.insert(ends.end(), changes.ends().begin(), changes.ends().end());
  for (journal::Ticket& ticket : *changes.mutable_tickets())
    put_or_erase(tickets, {ticket.token_high(), ticket.token_low()}, ticket, ticket.uses() > 0);
}

void Snapshot::apply_departures(const journal::Changes& changes) {
  for (const SegmentId segment : changes.gone_segments()) segments.erase(segment);
  for (const std::uint64_t board : changes.gone_boards()) boards.erase(board);
  for (const PeerId peer : changes.gone_sessions()) {
    sessions.erase(peer);
    calls.erase(calls.lower_bound({peer, 0}), calls.upper_bound({peer, UINT64_MAX}));
  }
  for (const PeerId peer : changes.gone_peers()) {
    peers.erase(peer);
    holders.erase(peer);
  }
}

void Snapshot::finish() {
  for (auto& [peer, session] : sessions) keep_what_is_left(session, false);
}

}  // namespace tensorbus::core
