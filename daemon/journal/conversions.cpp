#include "daemon/journal/conversions.h"

#include "proto/bundle.h"

namespace tensorbus::journal {
namespace {

namespace records = core::records;

// Each write() unpacks its record, so that a new field does not compile until it is written here.

void write(Changes& changes, const records::Counters& record) {
  const auto& [broker_id, crashes, last_version, last_segment, last_peer, last_serial, last_pipe] = record;
  Counters& saved = *changes.mutable_counters();
  if (broker_id != 0) saved.set_broker_id(broker_id);
  if (crashes != 0) saved.set_crashes(crashes);
  if (last_version != 0) saved.set_last_version(last_version);
  if (last_segment != 0) saved.set_last_segment(last_segment);
  if (last_peer != 0) saved.set_last_peer(last_peer);
  if (last_serial != 0) saved.set_last_serial(last_serial);
  if (last_pipe != 0) saved.set_last_pipe(last_pipe);
}

records::Counters read(const Counters& saved) {
  return {saved.broker_id(), saved.crashes(),     saved.last_version(), saved.last_segment(),
          saved.last_peer(), saved.last_serial(), saved.last_pipe()};
}

void write(Changes& changes, const records::Peer& record) {
  const auto& [id, description, label, pid, user] = record;
  Peer& saved = *changes.add_peers();
  saved.set_id(id);
  saved.set_description(description);
  saved.set_label(label);
  saved.set_pid(pid);
  saved.set_user(user);
}

records::Peer read(const Peer& saved) {
  return {saved.id(), saved.description(), saved.label(), saved.pid(), saved.user()};
}

void write(Changes& changes, const records::Sight& record) {
  const auto& [peer, device] = record;
  Sight& saved = *changes.add_sights();
  saved.set_peer(peer);
  proto::write_id(*saved.mutable_device(), device);
}

records::Sight read(const Sight& saved) { return {saved.peer(), proto::read_id(saved.device())}; }

void write(Changes& changes, const records::Segment& record) {
  const auto& [id, file, bytes, state, owner, payer, device, device_quota, ipc_handle, is_reserved] = record;
  Segment& saved = *changes.add_segments();
  saved.set_id(id);
  saved.set_file(file);
  saved.set_bytes(bytes);
  saved.set_state(state);
  saved.set_owner(owner);
  saved.set_payer(payer);
  if (device != proto::host) proto::write_id(*saved.mutable_device(), device);
  saved.set_device_quota(device_quota);
  saved.set_ipc_handle(ipc_handle);
  saved.set_is_reserved(is_reserved);
}

records::Segment read(const Segment& saved) {
  return {saved.id(),
          saved.file(),
          saved.bytes(),
          saved.state(),
          saved.owner(),
          saved.payer(),
          proto::read_id(saved.device()),
          saved.device_quota(),
          saved.ipc_handle(),
          saved.is_reserved()};
}

void write(Changes& changes, const records::Pages& record) {
  const auto& [segment, run, are_reserved] = record;
  Pages& saved = *changes.add_pages();
  saved.set_segment(segment);
  saved.set_begin(run.begin);
  saved.set_end(run.end);
  saved.set_are_reserved(are_reserved);
}

records::Pages read(const Pages& saved) {
  return {saved.segment(), {saved.begin(), saved.end()}, saved.are_reserved()};
}

void write(Changes& changes, const records::Mapper& record) {
  const auto& [segment, peer, is_informed, pins] = record;
  Mapper& saved = *changes.add_mappers();
  saved.set_segment(segment);
  saved.set_peer(peer);
  saved.set_is_informed(is_informed);
  saved.set_pins(pins);
}

records::Mapper read(const Mapper& saved) {
  return {saved.segment(), saved.peer(), saved.is_informed(), saved.pins()};
}

void write(Changes& changes, const records::Hold& record) {
  const auto& [peer, storage, count] = record;
  Hold& saved = *changes.add_holds();
  saved.set_peer(peer);
  proto::write_storage(*saved.mutable_storage(), storage);
  saved.set_count(count);
}

records::Hold read(const Hold& saved) {
  return {saved.peer(), proto::read_storage(saved.storage()), saved.count()};
}

void write(Changes& changes, const records::Meta& record) {
  const auto& [storage, binding, is_gone] = record;
  Meta& saved = *changes.add_metas();
  proto::write_storage(*saved.mutable_storage(), storage);
  if (binding) proto::write_storage(*saved.mutable_binding(), *binding);
  saved.set_is_gone(is_gone);
}

records::Meta read(const Meta& saved) {
  return {proto::read_storage(saved.storage()),
          saved.has_binding() ? std::optional(proto::read_storage(saved.binding())) : std::nullopt,
          saved.is_gone()};
}

void write(Changes& changes, const records::Bundle& record) {
  const auto& [number, storages, nodes, metadata, failed_attempts] = record;
  Bundle& saved = *changes.add_bundles();
  saved.set_number(number);
  saved.mutable_content()->set_storages(storages);
  saved.mutable_content()->set_nodes(nodes);
  if (!metadata.empty()) saved.mutable_content()->set_metadata(metadata);
  saved.set_failed_attempts(failed_attempts);
}

records::Bundle read(const Bundle& saved) {
  return {saved.number(), saved.content().storages(), saved.content().nodes(), saved.content().metadata(),
          saved.failed_attempts()};
}

void write(Changes& changes, const records::Name& record) {
  const auto& [name, version, bundle, readonly, tag, payer, maker, evictable, cache, last_used] = record;
  Name& saved = *changes.add_names();
  saved.set_name(name);
  saved.set_version(version);
  saved.set_bundle(bundle);
  saved.set_readonly(readonly);
  if (tag) saved.set_tag(*tag);
  saved.set_payer(payer);
  saved.set_maker(maker.peer);
  saved.set_makers_call(maker.request);
  saved.set_evictable(evictable);
  saved.set_cache(cache);
  saved.set_last_used_ns(nanoseconds_of(last_used));
}

records::Name read(const Name& saved) {
  return {saved.name(),
          saved.version(),
          saved.bundle(),
          saved.readonly(),
          saved.has_tag() ? std::optional(saved.tag()) : std::nullopt,
          saved.payer(),
          {saved.maker(), saved.makers_call()},
          saved.evictable(),
          saved.cache(),
          time_at(saved.last_used_ns())};
}

void write(Changes& changes, const records::Route& record) {
  const auto& [number, name, kind, serial, state, is_listed, queue, finisher, has_untold_loss,
               had_damaged_board, owner, service] = record;
  Route& saved = *changes.add_routes();
  saved.set_number(number);
  saved.set_name(name);
  saved.set_kind(kind);
  saved.set_serial(serial);
  saved.set_state(state);
  saved.set_is_listed(is_listed);
  saved.set_queue(queue);
  saved.set_finisher(finisher);
  saved.set_has_untold_loss(has_untold_loss);
  saved.set_had_damaged_board(had_damaged_board);
  saved.set_owner(owner.first);
  saved.set_owners_handle(owner.second);
  saved.set_service(service);
}

records::Route read(const Route& saved) {
  return {saved.number(),
          saved.name(),
          saved.kind(),
          saved.serial(),
          saved.state(),
          saved.is_listed(),
          saved.queue(),
          saved.finisher(),
          saved.has_untold_loss(),
          saved.had_damaged_board(),
          {saved.owner(), saved.owners_handle()},
          saved.service()};
}

void write(Changes& changes, const records::Board& record) {
  const auto& [number, route, file, first, is_damaged, seats] = record;
  Board& saved = *changes.add_boards();
  saved.set_number(number);
  saved.set_route(route);
  saved.set_file(file);
  saved.set_first(first);
  saved.set_is_damaged(is_damaged);
  for (const auto& [peer, lane] : seats) {
    saved.add_peers(peer);
    saved.add_lanes(lane);
  }
}

std::vector<records::Board::Seat> seats_of(const Board& saved) {
  core::check_record(saved.peers_size() == saved.lanes_size(), "board");
  std::vector<records::Board::Seat> seats;
  for (int at = 0; const core::PeerId peer : saved.peers()) seats.push_back({peer, saved.lanes(at++)});
  return seats;
}

records::Board read(const Board& saved) {
  return {saved.number(), saved.route(), saved.file(), saved.first(), saved.is_damaged(), seats_of(saved)};
}

void write(Changes& changes, const records::Tally& record) {
  const auto& [route, sent, dropped] = record;
  Tally& saved = *changes.add_tallies();
  saved.set_route(route);
  saved.set_sent(sent);
  saved.set_dropped(dropped);
}

records::Tally read(const Tally& saved) { return {saved.route(), saved.sent(), saved.dropped()}; }

void write(Changes& changes, const records::Queue& record) {
  const auto& [number, capacity, drops_oldest, dropped] = record;
  Queue& saved = *changes.add_queues();
  saved.set_number(number);
  saved.set_capacity(capacity);
  saved.set_drops_oldest(drops_oldest);
  saved.set_dropped(dropped);
}

records::Queue read(const Queue& saved) {
  return {saved.number(), saved.capacity(), saved.drops_oldest(), saved.dropped()};
}

void write(Changes& changes, const records::Move& record) {
  const auto& [queue, kind, bundle, payer, place] = record;
  Move& saved = *changes.add_moves();
  saved.set_queue(queue);
  saved.set_kind(static_cast<Move::Kind>(kind));
  saved.set_bundle(bundle);
  saved.set_payer(payer);
  saved.set_place(place);
}

records::Move read(const Move& saved) {
  return {saved.queue(), static_cast<records::Move::Kind>(saved.kind()), saved.bundle(), saved.payer(),
          saved.place()};
}

void write(Changes& changes, const records::Handle& record) {
  const auto& [peer, id, route, queue, sent, limit, highest_limit, watched, inbox, has_received] = record;
  Handle& saved = *changes.add_handles();
  saved.set_peer(peer);
  saved.set_id(id);
  saved.set_route(route);
  saved.set_queue(queue);
  saved.set_sent(sent);
  saved.set_limit(limit);
  saved.set_highest_limit(highest_limit);
  saved.set_watched(watched);
  saved.set_inbox(inbox);
  saved.set_has_received(has_received);
}

records::Handle read(const Handle& saved) {
  return {saved.peer(),  saved.id(),          saved.route(),         saved.queue(),
          saved.sent(),  saved.limit(),       saved.highest_limit(), saved.watched(),
          saved.inbox(), saved.has_received()};
}

void write(Changes& changes, const records::Lease& record) {
  const auto& [receive, handle, bundle, payer, most_attempts] = record;
  Lease& saved = *changes.add_leases();
  saved.set_peer(receive.peer);
  saved.set_receive(receive.request);
  saved.set_handle(handle);
  saved.set_bundle(bundle);
  saved.set_payer(payer);
  saved.set_most_attempts(most_attempts);
}

records::Lease read(const Lease& saved) {
  return {
      {saved.peer(), saved.receive()}, saved.handle(), saved.bundle(), saved.payer(), saved.most_attempts()};
}

void write(Changes& changes, const records::TakenRequest& record) {
  const auto& [route, call, worker, is_cancelled] = record;
  TakenRequest& saved = *changes.add_taken_requests();
  saved.set_route(route);
  saved.set_inbox(call.inbox);
  saved.set_call(call.number);
  saved.set_worker(worker);
  saved.set_is_cancelled(is_cancelled);
}

records::TakenRequest read(const TakenRequest& saved) {
  return {saved.route(), {saved.inbox(), saved.call()}, saved.worker(), saved.is_cancelled()};
}

void write(Changes& changes, const records::End& record) {
  const auto& [name, serial, state] = record;
  End& saved = *changes.add_ends();
  saved.set_name(name);
  saved.set_serial(serial);
  saved.set_state(state);
}

records::End read(const End& saved) { return {saved.name(), saved.serial(), saved.state()}; }

void write(Changes& changes, const records::Ticket& record) {
  const auto& [token, uses, bundle, issuer, linger_ms, deadline, pipe, lasts_while_held] = record;
  Ticket& saved = *changes.add_tickets();
  saved.set_token_high(token.high);
  saved.set_token_low(token.low);
  saved.set_uses(uses);
  saved.set_bundle(bundle);
  saved.set_issuer(issuer);
  if (linger_ms) saved.set_linger_ms(*linger_ms);
  if (deadline != core::Time::max()) saved.set_deadline_ns(nanoseconds_of(deadline));
  saved.set_pipe(pipe);
  saved.set_lasts_while_held(lasts_while_held);
}

records::Ticket read(const Ticket& saved) {
  return {{saved.token_high(), saved.token_low()},
          saved.uses(),
          saved.bundle(),
          saved.issuer(),
          saved.has_linger_ms() ? std::optional(saved.linger_ms()) : std::nullopt,
          saved.has_deadline_ns() ? time_at(saved.deadline_ns()) : core::Time::max(),
          saved.pipe(),
          saved.lasts_while_held()};
}

void write(Changes& changes, const records::SpentTicket& record) {
  const auto& [token, order, was_in_a_pipe, storages, nodes] = record;
  SpentTicket& saved = *changes.add_spent_tickets();
  saved.set_token_high(token.high);
  saved.set_token_low(token.low);
  saved.set_order(order);
  saved.set_was_in_a_pipe(was_in_a_pipe);
  saved.set_storages(storages);
  saved.set_nodes(nodes);
}

records::SpentTicket read(const SpentTicket& saved) {
  return {{saved.token_high(), saved.token_low()},
          saved.order(),
          saved.was_in_a_pipe(),
          saved.storages(),
          saved.nodes()};
}

void write(Changes& changes, const records::GraceHold& record) {
  const auto& [peer, description, storages, deadline] = record;
  GraceHold& saved = *changes.add_grace_holds();
  saved.set_peer(peer);
  saved.set_description(description);
  saved.set_storages(storages);
  saved.set_deadline_ns(nanoseconds_of(deadline));
}

records::GraceHold read(const GraceHold& saved) {
  return {saved.peer(), saved.description(), saved.storages(), time_at(saved.deadline_ns())};
}

void write(Changes& changes, records::SeatedPeer seated) { changes.add_seated_peers(seated.peer); }
void write(Changes& changes, records::GoneSegment gone) { changes.add_gone_segments(gone.id); }
void write(Changes& changes, records::GoneBoard gone) { changes.add_gone_boards(gone.number); }
void write(Changes& changes, records::GonePeer gone) { changes.add_gone_peers(gone.id); }

template <typename Record>
std::size_t string_bytes(const Record& record) {
  std::size_t bytes = 0;  // NOLINT(misc-const-correctness): it is only for a record with no string.
  if constexpr (requires { record.name; }) bytes += record.name.size();
  if constexpr (requires { record.storages; }) bytes += record.storages.size();
  if constexpr (requires { record.nodes; }) bytes += record.nodes.size();
  if constexpr (requires { record.metadata; }) bytes += record.metadata.size();
  return bytes;
}

}  // namespace

std::size_t write_record(Changes& changes, const records::Record& record) {
  const auto write_one = [&](const auto& one) {
    write(changes, one);
    return string_bytes(one);
  };
  return std::visit(write_one, record);
}

void read_records(const Changes& changes, core::Snapshot& snapshot) {
  const auto apply_all = [&](const auto&... lists) {
    (std::ranges::for_each(lists, [&](const auto& saved) { snapshot.apply(read(saved)); }), ...);
  };
  snapshot.apply(read(changes.counters()));
  apply_all(changes.peers(), changes.sights(), changes.segments(), changes.pages(), changes.mappers(),
            changes.holds(), changes.metas(), changes.bundles(), changes.names(), changes.routes(),
            changes.boards(), changes.tallies(), changes.queues(), changes.moves(), changes.handles(),
            changes.leases(), changes.taken_requests(), changes.ends(), changes.tickets(),
            changes.spent_tickets(), changes.grace_holds());
  for (const core::PeerId peer : changes.seated_peers()) snapshot.apply(records::SeatedPeer{peer});
  for (const core::SegmentId id : changes.gone_segments()) snapshot.apply(records::GoneSegment{id});
  for (const std::uint64_t number : changes.gone_boards()) snapshot.apply(records::GoneBoard{number});
  for (const core::PeerId id : changes.gone_peers()) snapshot.apply(records::GonePeer{id});
}

std::uint64_t nanoseconds_of(core::Time time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

core::Time time_at(std::uint64_t nanoseconds) { return core::Time(std::chrono::nanoseconds(nanoseconds)); }

}  // namespace tensorbus::journal
