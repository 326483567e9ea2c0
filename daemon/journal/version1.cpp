#include "daemon/journal/version1.h"

#include <algorithm>

#include "daemon/core/channels.h"
#include "daemon/journal/conversions.h"
#include "daemon/journal/format.h"
#include "daemon/journal/version1.pb.h"
#include "daemon/store/inheritance.h"
#include "proto/bundle.h"

namespace tensorbus::journal {
namespace {

namespace records = core::records;
using core::check_record;
using core::PeerId;
using proto::SegmentId;
using proto::StorageSpec;
using store::FileKind;

class Version1Reader {
 public:
  explicit Version1Reader(const DataEnd& data_end) : data_end_(data_end) {}

  Contents read(std::string_view bytes, bool is_upgrade) {
    std::vector<v1::Record> handed_over;
    v1::Record record;
    for (std::string_view framed; take_framed(bytes, framed);) {
      check_record(record.ParseFromArray(framed.data(), static_cast<int>(framed.size())), "record");
      if (!read_lasting(record) && is_upgrade) handed_over.push_back(std::move(record));
    }
    convert_lasting(is_upgrade);
    for (v1::Record& next : handed_over) convert_handed_over(next);
    convert_ends(is_upgrade);
    keep_segments_for_ghosts();
    reserve_what_is_in_use();
    return std::move(contents_);
  }

 private:
  // False if the record counts only in an upgrade. After a crash it may be from one that failed long before.
  bool read_lasting(const v1::Record& record) {
    using v1::Record;
    switch (record.body_case()) {
      case Record::kStart:
        start_ = record.start();
        return true;
      case Record::kPeer:
        start_.set_last_peer(std::max(start_.last_peer(), record.peer().id()));
        peers_[record.peer().id()] = record.peer();
        return true;
      case Record::kPeerGone:
        peers_.erase(record.peer_gone());
        return true;
      case Record::kSegment:
        start_.set_last_segment(std::max(start_.last_segment(), record.segment().id()));
        segments_[record.segment().id()] = record.segment();
        return true;
      case Record::kSegmentGone:
        segments_.erase(record.segment_gone());
        return true;
      case Record::kUse:
        uses_.emplace(record.use().segment(), record.use().peer());
        return true;
      case Record::kName:
        start_.set_last_version(std::max(start_.last_version(), record.name().version()));
        names_[record.name().name()] = record.name();
        return true;
      case Record::kBindings:
        read_bindings(record.bindings());
        return true;
      case Record::kUnbound:
        snapshot_.metas.erase(proto::read_id(record.unbound()));
        return true;
      case Record::kGrown:
        for (const StorageSpec& meta : proto::read_storages(record.grown())) meta_record(meta);
        return true;
      case Record::kEnd:
        ends_[record.end().serial()] = record.end();
        return true;
      default:
        return false;
    }
  }

  records::Meta& meta_record(StorageSpec meta) {
    records::Meta& saved = snapshot_.metas[meta.id];
    meta.bytes = std::max(meta.bytes, saved.storage.bytes);
    saved.storage = meta;
    return saved;
  }

  void read_bindings(const v1::Bindings& tables) {
    const std::vector<StorageSpec> metas = proto::read_storages(tables.metas());
    const std::vector<StorageSpec> reals = proto::read_storages(tables.reals());
    check_record(metas.size() == reals.size(), "binding");
    for (std::size_t at = 0; at < metas.size(); ++at) meta_record(metas[at]).binding = reals[at];
  }

  void convert_lasting(bool is_upgrade) {
    records::Counters& counters = snapshot_.counters;
    counters.broker_id = start_.first_broker_id() + start_.crashes();
    counters.crashes = start_.crashes();
    counters.last_version = start_.last_version();
    counters.last_segment = start_.last_segment();
    counters.last_peer = start_.last_peer();
    counters.last_serial = start_.last_serial();
    for (const auto& [id, peer] : peers_) {
      snapshot_.peers[id] = {id, peer.description()};
      if (is_upgrade && !peer.is_ghost()) continue;
      ghosts_.insert(id);
      Session& session = new_session(id);
      session.set_greeted(true);
      session.set_expelled(true);
    }
    for (const auto& [id, segment] : segments_) convert_segment(segment);
    for (auto& [key, name] : names_) {
      if (!name.has_bundle()) continue;
      records::Name& saved = snapshot_.names[key];
      saved.version = name.version();
      saved.bundle = add_bundle(*name.mutable_bundle());
      saved.readonly = name.readonly();
      if (name.has_tag()) saved.tag = name.tag();
      saved.payer = name.payer();
    }
  }

  void convert_segment(const v1::Segment& segment) {
    const bool is_staged = segment.state() == static_cast<std::uint32_t>(proto::SegmentState::staged);
    const bool is_borrowed = !segment.ipc_handle().empty();
    const PeerId owner = segment.owner();
    records::Segment& saved = snapshot_.segments[segment.id()].record;
    saved.id = segment.id();
    saved.file = store::file_name(is_staged ? FileKind::staged_segment : FileKind::segment, segment.id());
    saved.bytes = segment.bytes();
    saved.state = segment.state();
    if (peers_.contains(owner) && (is_borrowed || !ghosts_.contains(owner))) saved.owner = owner;
    if (!segment.has_device()) return;
    saved.device = proto::read_id(segment.device());
    saved.device_quota = segment.device_quota();
    saved.ipc_handle = segment.ipc_handle();
    saved.is_reserved = !is_borrowed && !is_staged;
  }

  void convert_handed_over(v1::Record& record) {
    using v1::Record;
    switch (record.body_case()) {
      case Record::kSegmentState:
        return convert_segment_state(record.segment_state());
      case Record::kStorages:
        if (record.storages().stranded()) keep_for_good(record.storages().storages());
        return;
      case Record::kHolds:
        return convert_holds(record.holds());
      case Record::kPeerState:
        for (const wire::Id& device : record.peer_state().seen())
          snapshot_.holders[record.peer_state().peer()].seen.insert(proto::read_id(device));
        return;
      case Record::kClaim:
        snapshot_.names[record.claim().name()].maker = {record.claim().peer(), record.claim().request()};
        return;
      case Record::kBundle:
        return bundle_numbers_.push_back(add_bundle(*record.mutable_bundle()));
      case Record::kRoute:
        return convert_route(record.route());
      case Record::kTicket:
        return convert_ticket(record.ticket());
      case Record::kSession:
        return convert_session(*record.mutable_session());
      case Record::kDeparture:
        return snapshot_.apply(records::GraceHold{record.departure().peer(), record.departure().description(),
                                                  record.departure().storages(),
                                                  time_at(record.departure().deadline_ns())});
      default:
        return;
    }
  }

  void convert_segment_state(const v1::SegmentState& state) {
    core::Snapshot::Segment& segment = snapshot_.segments[state.id()];
    segment.record.payer = state.payer();
    segment.record.is_reserved = segment.record.device != proto::host && state.charged_bytes() > 0;
    for (const std::uint64_t piece : state.reserved_pieces())
      reserve(state.id(), piece * proto::piece_bytes, proto::piece_bytes);
    for (const PeerId peer : state.informed()) segment.mappers[peer].is_informed = true;
    for (const PeerId peer : state.pinners()) segment.mappers[peer].pins = true;
    keep_for_good(state.stranded());
  }

  void convert_holds(const v1::Holds& holds) {
    const std::vector<StorageSpec> specs = proto::read_storages(holds.storages());
    check_record(std::ssize(specs) == holds.counts_size(), "list of holds");
    for (int at = 0; const StorageSpec& spec : specs)
      snapshot_.holders[holds.peer()].holds[spec.id] = {holds.peer(), spec, holds.counts(at++)};
  }

  void convert_route(const v1::Route& route) {
    std::vector<std::uint64_t> queues;
    for (const v1::Route::Queue& queue : route.queues()) {
      check_record(queue.bundles_size() == queue.payers_size(), "queue");
      core::Snapshot::Queue& saved = snapshot_.queues[queues.emplace_back(++snapshot_.last_number)];
      saved.record.capacity = queue.capacity();
      saved.record.drops_oldest = queue.drops_oldest();
      saved.record.dropped = queue.dropped();
      for (int at = 0; at < queue.bundles_size(); ++at)
        saved.values.push_back({bundle_at(queue.bundles(at)), queue.payers(at)});
    }
    const std::uint64_t number = ++snapshot_.last_number;
    records::Route& saved = snapshot_.routes[number];
    saved.number = number;
    saved.name = route.name();
    saved.kind = static_cast<std::uint32_t>(route.is_topic() ? RouteKind::topic : RouteKind::channel);
    saved.serial = route.serial();
    saved.state = route.state();
    saved.is_listed = route.is_listed();
    if (!route.is_topic() && !queues.empty()) saved.queue = queues.front();
    saved.finisher = route.finisher();
    saved.has_untold_loss = (route.lost_values() && route.handles().empty()) ||
                            std::ranges::any_of(route.handles(), &v1::Route::Handle::must_hear_of_loss);
    snapshot_.tallies[number].sent = route.sent();
    snapshot_.tallies[number].dropped = route.dropped();
    if (route.is_listed()) ends_.erase(route.serial());
    for (const v1::Route::Handle& handle : route.handles()) {
      check_record(!handle.has_queue() || handle.queue() < queues.size(), "handle");
      records::Handle& entry = snapshot_.handles[{handle.peer(), handle.id()}];
      entry.peer = handle.peer();
      entry.id = handle.id();
      entry.route = number;
      if (handle.has_queue()) entry.queue = queues[handle.queue()];
      entry.sent = handle.sent();
      entry.limit = handle.limit();
      entry.highest_limit = handle.highest_limit();
      entry.watched = handle.watched();
    }
  }

  void convert_ticket(const v1::Ticket& ticket) {
    records::Ticket& saved = snapshot_.tickets[proto::read_id(ticket.token())];
    saved.bundle = bundle_at(ticket.bundle());
    saved.issuer = ticket.issuer();
    saved.uses = ticket.uses();
    if (ticket.has_linger_ms()) saved.linger_ms = ticket.linger_ms();
    if (ticket.has_deadline_ns()) saved.deadline = time_at(ticket.deadline_ns());
  }

  void convert_session(v1::Session& session) {
    Session& saved = new_session(session.peer());
    saved.set_greeted(session.greeted());
    saved.set_is_from_fork(session.is_from_fork());
    saved.set_expelled(session.expelled());
    saved.set_last_call(session.last_call());
    saved.set_read(session.unread().size());
    saved.set_consumed(session.unread().size());
    saved.mutable_unhandled()->swap(*session.mutable_unread());
    saved.mutable_unhandled_files()->Swap(session.mutable_unread_files());
    saved.set_can_write(session.can_write());
    saved.set_written(session.written());
    saved.mutable_unwritten()->swap(*session.mutable_unwritten());
    saved.mutable_for_child()->swap(*session.mutable_bequest());
    for (const v1::Session::Attachment& attachment : session.attachments()) {
      Session::Attachment& entry = *saved.add_attachments();
      entry.set_position(attachment.position());
      entry.set_file(attachment.file());
    }
    for (const v1::Session::Undelivered& batch : session.undelivered()) {
      Session::Undelivered& entry = *saved.add_undelivered();
      entry.set_source(batch.source());
      entry.set_reply_end(batch.reply_end());
      for (const std::uint64_t place : batch.bundles()) entry.add_bundles(bundle_at(place));
    }
    for (const v1::Session::WaitingCall& call : session.waiting()) {
      WaitingCall& entry = contents_.calls[{session.peer(), call.request().id()}];
      entry.set_since_ns(call.since_ns());
      entry.set_request(call.request().SerializeAsString());
    }
  }

  // A crash has lost the values of a finished channel, but a receiver that comes later must hear of that, and
  // find its end.
  void convert_ends(bool is_upgrade) {
    std::set<std::string> listed;
    for (const auto& [serial, end] : std::exchange(ends_, {})) {
      snapshot_.counters.last_serial = std::max(snapshot_.counters.last_serial, serial);
      if (end.state() != static_cast<std::uint32_t>(core::ChannelState::finished)) {
        records::End& saved = snapshot_.ends.emplace_back();
        saved.name = end.name();
        saved.serial = serial;
        saved.state = end.state();
      } else if (!is_upgrade && listed.insert(end.name()).second) {
        v1::Route route;
        route.set_name(end.name());
        route.set_serial(serial);
        route.set_state(end.state());
        route.set_is_listed(true);
        route.set_lost_values(true);
        route.add_queues()->set_capacity(end.capacity());
        convert_route(route);
      }
    }
  }

  // Nobody knows which bytes a client from before a crash uses. So it holds one storage over all that the
  // segment has.
  void keep_segments_for_ghosts() {
    const std::uint64_t id_prefix = proto::random_word();
    for (const auto& [id, peer] : uses_) {
      const auto found = snapshot_.segments.find(id);
      if (found == snapshot_.segments.end() || !ghosts_.contains(peer)) continue;
      const records::Segment& segment = found->second.record;
      const std::uint64_t bytes = segment.device != proto::host ? segment.bytes : data_end_(segment.file);
      if (bytes == 0 || segment.state == static_cast<std::uint32_t>(proto::SegmentState::staged)) continue;
      const StorageSpec all{
          {id_prefix, id}, segment.device != proto::host ? StorageKind::cuda : StorageKind::cpu, bytes, id, 0,
          segment.device};
      snapshot_.holders[peer].holds[all.id] = {peer, all, 1};
    }
  }

  // No pieces were recorded for a segment from before a crash.
  void reserve_what_is_in_use() {
    const auto reserve_for = [this](const StorageSpec& spec) {
      if (spec.kind == StorageKind::cpu && spec.bytes > 0) reserve(spec.segment, spec.offset, spec.bytes);
    };
    const auto reserve_for_all = [&](const std::string& table) {
      std::ranges::for_each(proto::read_storages(table), reserve_for);
    };
    for (const auto& [number, bundle] : snapshot_.bundles) reserve_for_all(bundle.storages);
    for (const auto& [peer, hold] : snapshot_.grace_holds) reserve_for_all(hold.storages);
    for (const auto& [id, meta] : snapshot_.metas) reserve_for(meta.binding.value_or(StorageSpec()));
    for (const auto& [peer, holder] : snapshot_.holders) {
      for (const auto& [id, hold] : holder.holds) reserve_for(hold.storage);
    }
    for (const auto& [id, segment] : segments_) {
      if (!segment.has_device() && segment.state() == static_cast<std::uint32_t>(proto::SegmentState::sealed))
        reserve(id, 0, segment.bytes());
    }
  }

  void reserve(SegmentId id, std::uint64_t offset, std::uint64_t bytes) {
    core::Snapshot::Segment& segment = snapshot_.segments[id];
    segment.pages.push_back({id, {offset, std::min(offset + bytes, segment.record.bytes)}, true});
  }

  // They are of a child that had no connection, and whose end nobody will see.
  void keep_for_good(const std::string& table) {
    if (table.empty()) return;
    const PeerId child = snapshot_.counters.last_peer + 1;
    snapshot_.counters.last_peer = child;
    snapshot_.peers[child] = {child, "a child with no connection"};
    for (const StorageSpec& spec : proto::read_storages(table))
      snapshot_.holders[child].holds[spec.id] = {child, spec, 1};
  }

  Session& new_session(PeerId peer) {
    Session& session = contents_.sessions[peer];
    session.set_peer(peer);
    session.set_socket(store::file_name(FileKind::client, peer));
    return session;
  }

  std::uint64_t add_bundle(wire::Bundle& bundle) {
    const std::uint64_t number = ++snapshot_.last_number;
    snapshot_.bundles[number] = {number, std::move(*bundle.mutable_storages()),
                                 std::move(*bundle.mutable_nodes()), bundle.metadata()};
    return number;
  }

  [[nodiscard]] std::uint64_t bundle_at(std::uint64_t place) const {
    check_record(place < bundle_numbers_.size(), "value");
    return bundle_numbers_[place];
  }

  const DataEnd& data_end_;
  Contents contents_;
  core::Snapshot& snapshot_ = contents_.core;
  v1::Start start_;
  std::map<PeerId, v1::Peer> peers_;
  std::set<PeerId> ghosts_;  // The clients from before a crash.
  std::map<SegmentId, v1::Segment> segments_;
  std::set<std::pair<SegmentId, PeerId>> uses_;
  std::map<std::string, v1::Name> names_;
  std::map<std::uint64_t, v1::End> ends_;
  std::vector<std::uint64_t> bundle_numbers_;
};

}  // namespace

Contents read_version1(std::string_view journal, bool is_upgrade, const DataEnd& data_end) {
  check_record(version_of(journal) == 1, "version");
  return Version1Reader(data_end).read(journal.substr(journal_header().size()), is_upgrade);
}

}  // namespace tensorbus::journal
