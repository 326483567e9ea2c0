#include "daemon/journal/saver.h"

#include "daemon/journal/records.h"
#include "daemon/server/bundles.h"

namespace tensorbus::journal {
namespace {

using journal::Record;

// A table has a limit, so a longer list takes several records.
constexpr std::size_t most_table_bytes = 1 << 20;

std::uint64_t nanoseconds_of(core::Time time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

}  // namespace

void Saver::save_lasting(const Lineage& lineage) {
  Record record;
  journal::Start& start = *record.mutable_start();
  start.set_first_broker_id(lineage.first_broker_id);
  start.set_crashes(lineage.crashes);
  start.set_last_peer(lineage.last_peer);
  start.set_last_version(registry_.names_.last_version_);
  start.set_last_segment(registry_.segments_.last_id_);
  start.set_last_serial(registry_.channels_.last_serial_);
  sink_(record);

  for (const auto& [peer, description] : registry_.peers_) {
    record = peer_record(peer, description);
    record.mutable_peer()->set_is_ghost(registry_.ghosts_.contains(peer));
    sink_(record);
  }
  save_segments();
  save_names();
  save_bindings();
  save_ends();
}

void Saver::save_segments() {
  for (const auto& [id, known] : registry_.segments_.all_) {
    const std::shared_ptr<core::Segment> segment = known.lock();
    sink_(record_of(*segment));
    for (const core::PeerId user : segment->users()) sink_(use_record(id, user));
  }
}

void Saver::save_names() {
  for (const auto& [name, entry] : registry_.names_.entries_) {
    if (!entry.stored.bundle) continue;
    Record record = record_of(name, entry.version, entry.stored);
    record.mutable_name()->set_payer(entry.charge.payer());
    sink_(record);
  }
}

void Saver::save_bindings() {
  for (const auto& [id, storage] : registry_.storages_.all_) {
    if (storage->binding()) {
      const core::Binding binding{storage->spec(), storage->binding()->spec()};
      sink_(record_of({&binding, 1}));
    }
  }
}

void Saver::save_ends() {
  for (const core::ChannelEnd& end : registry_.channels_.recent_ends_) sink_(record_of(end));
  for (const auto& [key, route] : registry_.channels_.routes_) {
    if (route->state != core::ChannelState::open) sink_(record_of(route->as_end()));
  }
}

void Saver::save_rest() {
  save_segment_states();
  save_storages();
  save_holds();
  save_claims();
  save_routes();
  save_tickets();
  save_departures();
}

void Saver::save_segment_states() {
  for (const auto& [id, known] : registry_.segments_.all_) {
    const std::shared_ptr<core::Segment> segment = known.lock();
    Record record;
    journal::SegmentState& saved = *record.mutable_segment_state();
    saved.set_id(id);
    saved.set_inherited(segment->inherited_);
    saved.set_charged_bytes(segment->quota_charge_.bytes());
    saved.set_payer(segment->limit_charge_.payer());
    for (const auto& [piece, storages] : segment->storages_in_piece_) saved.add_reserved_pieces(piece);
    saved.mutable_informed()->Add(segment->informed_.begin(), segment->informed_.end());
    saved.mutable_pinners()->Add(segment->pinners_.begin(), segment->pinners_.end());
    for (const proto::StorageSpec& spec : segment->stranded_)
      proto::append_storage(*saved.mutable_stranded(), spec);
    sink_(record);
    if (const auto& file = segment->file().descriptor)
      names_.emplace(file->get(), segment_file_name(id, segment->file().state));
  }
}

void Saver::save_storages() {
  for (const bool stranded : {false, true}) {
    Record record;
    record.mutable_storages()->set_stranded(stranded);
    std::string& table = *record.mutable_storages()->mutable_storages();
    for (const auto& [id, storage] : registry_.storages_.all_) {
      if (storage->stranded_ == stranded) proto::append_storage(table, storage->spec());
      if (table.size() < most_table_bytes) continue;
      sink_(record);
      table.clear();
    }
    sink_(record);
  }
}

void Saver::save_holds() {
  for (const core::Hold& meta : registry_.kept_for_ghosts_) {
    Record record;
    record.mutable_storages()->set_kept_for_ghosts(true);
    proto::append_storage(*record.mutable_storages()->mutable_storages(), meta->spec());
    sink_(record);
  }
  for (const auto& [peer, holder] : registry_.storages_.peers_) {
    Record record;
    record.mutable_peer_state()->set_peer(peer);
    record.mutable_peer_state()->set_needs_fixed_sizes(holder.needs_fixed_sizes);
    for (const proto::DeviceId device : holder.seen)
      proto::write_id(*record.mutable_peer_state()->add_seen(), device);
    sink_(record);

    journal::Holds& holds = *record.mutable_holds();
    for (const auto& [id, hold] : holder.holds) {
      holds.set_peer(peer);
      proto::append_storage(*holds.mutable_storages(), hold.storage->spec());
      holds.add_counts(hold.count);
      holds.add_first_bytes(hold.first_bytes);
      if (holds.storages().size() < most_table_bytes) continue;
      sink_(record);
      holds.Clear();
    }
    if (holds.counts_size() > 0) sink_(record);
  }
}

// A claim on a meta storage is left out, since nothing rests on it.
void Saver::save_claims() {
  for (const auto& [name, entry] : registry_.names_.entries_) {
    if (!entry.maker) continue;
    Record record;
    record.mutable_claim()->set_name(name);
    record.mutable_claim()->set_peer(entry.maker->peer);
    record.mutable_claim()->set_request(entry.maker->request);
    sink_(record);
  }
}

void Saver::save_routes() {
  const core::Channels& channels = registry_.channels_;
  std::map<const core::Channels::Route*, bool> routes;
  for (const auto& [key, route] : channels.routes_) routes.emplace(route.get(), true);
  for (const auto& [key, handle] : channels.handles_) routes.emplace(handle.route.get(), false);
  for (const auto& [route, is_listed] : routes) {
    Record record;
    journal::Route& saved = *record.mutable_route();
    saved.set_name(route->name);
    saved.set_is_topic(route->kind == core::Channels::Kind::topic);
    saved.set_serial(route->serial);
    saved.set_state(static_cast<std::uint32_t>(route->state));
    saved.set_is_listed(is_listed);
    saved.set_lost_values(route->lost_values);
    saved.set_sent(route->sent);
    saved.set_dropped(route->dropped);
    saved.set_finisher(route->end_charge.payer());
    std::map<const core::Queue*, std::uint64_t> indexes;
    for (const core::Queue& queue : route->queues) {
      indexes.emplace(&queue, saved.queues_size());
      save_queue(saved, queue);
    }
    for (const core::Channels::Handle* handle : route->handles) {
      journal::Route::Handle& entry = *saved.add_handles();
      entry.set_peer(handle->key.first);
      entry.set_id(handle->key.second);
      if (handle->queue != nullptr) entry.set_queue(indexes.at(handle->queue));
      entry.set_sent(handle->sent);
      entry.set_limit(handle->limit);
      entry.set_highest_limit(handle->highest_limit);
      entry.set_watched(handle->watched);
      entry.set_must_hear_of_loss(handle->must_hear_of_loss);
    }
    sink_(record);
  }
}

void Saver::save_queue(journal::Route& saved, const core::Queue& queue) {
  journal::Route::Queue& entry = *saved.add_queues();
  entry.set_capacity(queue.capacity_);
  entry.set_drops_oldest(queue.drops_oldest_);
  entry.set_subscriber(queue.subscriber_ ? queue.subscriber_->peer : 0);
  entry.set_dropped(queue.dropped_);
  for (const core::Queue::Entry& value : queue.values_) {
    entry.add_bundles(number_of(value.bundle));
    entry.add_payers(value.charge.payer());
  }
}

void Saver::save_tickets() {
  for (const auto& [token, ticket] : registry_.tickets_.tickets_) {
    Record record;
    journal::Ticket& saved = *record.mutable_ticket();
    proto::write_id(*saved.mutable_token(), token);
    saved.set_bundle(number_of(ticket.bundle));
    saved.set_issuer(ticket.issuer);
    saved.set_uses(ticket.terms.uses);
    if (ticket.terms.linger) saved.set_linger_ms(static_cast<std::uint64_t>(ticket.terms.linger->count()));
    if (ticket.deadline != core::Time::max()) saved.set_deadline_ns(nanoseconds_of(ticket.deadline));
    sink_(record);
  }
}

void Saver::save_departures() {
  for (const auto& [peer, departure] : registry_.grace_holds_.all_) {
    Record record;
    journal::Departure& saved = *record.mutable_departure();
    saved.set_peer(peer);
    saved.set_description(departure.description);
    for (const core::Hold& storage : departure.held.holds)
      proto::append_storage(*saved.mutable_storages(), storage->spec());
    saved.set_deadline_ns(nanoseconds_of(departure.deadline));
    sink_(record);
  }
}

void Saver::save(server::Session& session) {
  session.send_freed();
  names_.emplace(session.socket(), store::file_name(store::FileKind::client, session.peer()));
  Record record;
  journal::Session& saved = *record.mutable_session();
  saved.set_peer(session.peer());
  saved.set_greeted(session.greeted);
  saved.set_is_from_fork(session.is_from_fork);
  saved.set_expelled(session.expelled);
  saved.set_last_call(session.last_call_);
  for (const core::Hold& storage : session.inherited)
    proto::append_storage(*saved.mutable_inherited(), storage->spec());
  saved.set_unread(std::string(session.reader_.unread()));
  for (const base::Fd& file : session.reader_.descriptors())
    saved.add_unread_files(file ? name_in_transit(file) : "");
  if (const auto& writer = session.writer_) {
    saved.set_can_write(true);
    saved.set_written(writer->written());
    saved.set_unwritten(std::string(writer->unwritten()));
    for (const auto& [position, file] : writer->attachments()) {
      journal::Session::Attachment& attachment = *saved.add_attachments();
      attachment.set_position(position);
      attachment.set_file(name_in_transit(*file));
    }
  }
  for (const server::Session::Undelivered& batch : session.undelivered_) {
    journal::Session::Undelivered& entry = *saved.add_undelivered();
    entry.set_source(batch.source);
    entry.set_reply_end(batch.reply_end);
    for (const core::SharedBundle& bundle : batch.bundles) entry.add_bundles(number_of(bundle));
  }
  for (const auto& [id, call] : session.waiting_) {
    journal::Session::WaitingCall& entry = *saved.add_waiting();
    entry.set_since_ns(nanoseconds_of(call.since));
    *entry.mutable_request() = call.request;
  }
  sink_(record);
}

std::uint64_t Saver::number_of(const core::SharedBundle& bundle) {
  const auto [entry, is_new] = bundles_.emplace(bundle.get(), bundles_.size());
  if (is_new) {
    Record record;
    server::write_bundle(*record.mutable_bundle(), *bundle);
    sink_(record);
  }
  return entry->second;
}

std::map<std::string, int> Saver::files() const {
  std::map<std::string, int> files;
  for (const auto& [number, name] : names_) files.emplace(name, number);
  return files;
}

// A descriptor has one name, and so one owner, however many sessions are to be sent it.
std::string Saver::name_in_transit(const base::Fd& file) {
  return names_
      .try_emplace(file.get(),
                   store::file_name(store::FileKind::in_transit, static_cast<std::uint64_t>(file.get())))
      .first->second;
}

}  // namespace tensorbus::journal
