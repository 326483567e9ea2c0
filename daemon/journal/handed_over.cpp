// The part of Restorer that only an upgrade needs.
#include <fcntl.h>

#include "base/errors.h"
#include "daemon/journal/records.h"
#include "daemon/journal/restorer.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::journal {
namespace {

using core::Resource;
using journal::Record;
using proto::ProtocolError;

void check(bool is_sound, const char* what) {
  if (!is_sound) throw ProtocolError(fmt::format("the journal has an impossible {}", what));
}

}  // namespace

void Restorer::restore_handed_over(Record& record) {
  switch (record.body_case()) {
    case Record::kSegmentState:
      return restore(record.segment_state());
    case Record::kStorages:
      for (const core::Hold& storage : storages_in(record.storages().storages())) {
        storage->stranded_ = record.storages().stranded();
        if (record.storages().kept_for_ghosts()) registry_.kept_for_ghosts_.push_back(storage);
      }
      return;
    case Record::kHolds:
      return restore(record.holds());
    case Record::kPeerState: {
      const journal::PeerState& saved = record.peer_state();
      if (saved.needs_fixed_sizes()) registry_.storages_.keep_sizes_fixed(saved.peer());
      for (const wire::Id& device : saved.seen())
        registry_.storages_.note_device(saved.peer(), proto::read_id(device));
      return;
    }
    case Record::kClaim: {
      const core::Call maker{record.claim().peer(), record.claim().request()};
      const auto [named, is_new] = registry_.names_.entries_.try_emplace(record.claim().name());
      check(is_new && !registry_.names_.open_calls_.contains(maker), "claim");
      named->second.maker = maker;
      registry_.names_.open_calls_.emplace(
          maker, core::Names::OpenCall{named, {limit_of(maker.peer, Resource::handles), 1}});
      return;
    }
    case Record::kBundle:
      return check(bundles_.emplace_back(bundle_of(*record.mutable_bundle())) != nullptr, "value");
    case Record::kRoute:
      return restore(record.route());
    case Record::kTicket:
      return restore(record.ticket());
    case Record::kDeparture: {
      const journal::Departure& saved = record.departure();
      return registry_.grace_holds_.add(saved.peer(), saved.description(), storages_in(saved.storages()),
                                        core::Time(std::chrono::nanoseconds(saved.deadline_ns())));
    }
    case Record::kSession:
      return restore(*record.mutable_session());
    default:
      return;
  }
}

void Restorer::restore(const journal::SegmentState& saved) {
  check(storages_.empty() && segments_.contains(saved.id()), "segment");
  core::Segment& segment = *segments_.at(saved.id());
  segment.inherited_ = saved.inherited();
  segment.recharge(saved.charged_bytes());
  segment.limit_charge_ = {
      limit_of(saved.payer(), segment.is_borrowed() ? Resource::handles : Resource::segments), 1};
  for (const std::uint64_t piece : saved.reserved_pieces()) {
    check(!segment.inherited_ && !segment.is_on_device() && segment.bytes_in({piece, 1}) > 0, "piece");
    segment.storages_in_piece_.emplace(piece, 0);
  }
  segment.informed_.insert(saved.informed().begin(), saved.informed().end());
  segment.pinners_.insert(saved.pinners().begin(), saved.pinners().end());
  for (const proto::StorageSpec& spec : proto::read_storages(saved.stranded())) {
    segment.occupy(spec);
    segment.strand(spec);
  }
}

void Restorer::restore(const journal::Holds& saved) {
  const std::vector<core::Hold> storages = storages_in(saved.storages());
  check(std::ssize(storages) == saved.counts_size() && saved.first_bytes_size() == saved.counts_size(),
        "list of holds");
  for (int at = 0; const core::Hold& storage : storages) {
    core::Storages::CountedHold& hold = registry_.storages_.add_hold(saved.peer(), storage);
    hold.count = saved.counts(at);
    hold.first_bytes = saved.first_bytes(at++);
    if (storage->spec().kind == StorageKind::meta) storage->grow(hold.first_bytes);
  }
}

void Restorer::restore(const journal::Route& saved) {
  using core::Channels;
  Channels& channels = registry_.channels_;
  check(saved.state() <= static_cast<std::uint32_t>(core::ChannelState::deleted) &&
            (saved.is_topic() ? saved.state() == 0 && saved.queues_size() <= saved.handles_size()
                              : saved.queues_size() == 1),
        "channel");
  const auto route = std::make_shared<Channels::Route>(Channels::Route{
      .kind = saved.is_topic() ? Channels::Kind::topic : Channels::Kind::channel,
      .name = saved.name(),
      .serial = saved.serial(),
      .state = static_cast<core::ChannelState>(saved.state()),
      .sent = saved.sent(),
      .dropped = saved.dropped(),
      .end_charge = {limit_of(saved.finisher(), Resource::kept_bytes), core::Bundle().weight()},
      .lost_values = saved.lost_values()});
  if (saved.is_listed()) channels.routes_.emplace(std::pair(route->kind, route->name), route);

  std::vector<core::Queue*> queues;
  for (const journal::Route::Queue& entry : saved.queues()) {
    const core::SharedLimit subscriber = limit_of(entry.subscriber(), Resource::subscribed_bytes);
    check(saved.is_topic() == (subscriber != nullptr) && (subscriber || !entry.drops_oldest()) &&
              entry.bundles_size() == entry.payers_size(),
          "queue");
    core::Queue& queue = route->queues.emplace_back(entry.capacity(), entry.drops_oldest(), subscriber,
                                                    registry_.storages_, channels.outbox_);
    queue.dropped_ = entry.dropped();
    for (int at = entry.bundles_size() - 1; at >= 0; --at)
      queue.push_front({&bundle_at(entry.bundles(at)), 1},
                       limit_of(entry.payers(at), Resource::queued_bytes));
    queues.push_back(&queue);
  }
  for (const journal::Route::Handle& entry : saved.handles()) {
    const core::HandleKey key{entry.peer(), entry.id()};
    check_connected(entry.peer());
    check(entry.has_queue() ? entry.queue() < queues.size() && queues[entry.queue()] != nullptr
                            : saved.is_topic(),
          "handle");
    core::Queue* const queue = entry.has_queue() ? queues[entry.queue()] : nullptr;
    if (queue != nullptr && saved.is_topic())
      queues[entry.queue()] = nullptr;  // It is this subscriber's alone.
    Channels::Handle& handle = channels.add_handle(key, channels.admit(key), route, queue);
    handle.sent = entry.sent();
    handle.limit = entry.limit();
    handle.highest_limit = entry.highest_limit();
    handle.must_hear_of_loss = entry.must_hear_of_loss();
    if (entry.watched()) watched.push_back(key);
  }
}

void Restorer::restore(const journal::Ticket& saved) {
  core::Tickets& tickets = registry_.tickets_;
  const proto::TicketToken token = proto::read_id(saved.token());
  const core::SharedBundle& bundle = bundle_at(saved.bundle());
  constexpr std::uint64_t longest_linger_ms = std::uint64_t{1} << 42;
  check(!tickets.contains(token) && saved.linger_ms() < longest_linger_ms, "ticket");
  core::Tickets::Terms terms{.uses = saved.uses(), .ttl = std::nullopt, .linger = std::nullopt};
  if (saved.has_linger_ms()) terms.linger = std::chrono::milliseconds(saved.linger_ms());
  tickets.tickets_.emplace(
      token, core::Tickets::Ticket{bundle,
                                   saved.issuer(),
                                   terms,
                                   {limit_of(saved.issuer(), Resource::tickets), 1},
                                   {limit_of(saved.issuer(), Resource::kept_bytes), bundle->weight()}});
  tickets.by_issuer_.emplace(saved.issuer(), token);
  if (saved.has_deadline_ns())
    tickets.expire_by(token, core::Time(std::chrono::nanoseconds(saved.deadline_ns())));
}

void Restorer::restore(journal::Session& saved) {
  if (saved.greeted()) check_connected(saved.peer());
  server::Session& session = sessions.emplace_back(
      saved.peer(), file_named(store::file_name(store::FileKind::client, saved.peer())));
  session.greeted = saved.greeted();
  session.is_from_fork = saved.is_from_fork();
  session.expelled = saved.expelled();
  session.last_call_ = saved.last_call();
  session.inherited = storages_in(saved.inherited());

  std::deque<base::Fd> unread_files;
  for (const std::string& name : saved.unread_files())
    unread_files.emplace_back(name.empty() ? -1 : fcntl(file_named(name)->get(), F_DUPFD_CLOEXEC, 0));
  session.reader_ = proto::FrameReader(saved.unread(), std::move(unread_files));

  std::deque<proto::FrameWriter::Attachment> attachments;
  for (const journal::Session::Attachment& entry : saved.attachments()) {
    const std::uint64_t earliest = attachments.empty() ? saved.written() : attachments.back().position + 1;
    check(entry.position() >= earliest && entry.position() - saved.written() < saved.unwritten().size(),
          "attachment");
    attachments.push_back({entry.position(), file_named(entry.file())});
  }
  session.writer_.emplace(saved.written(), std::move(*saved.mutable_unwritten()), std::move(attachments));
  if (!saved.can_write()) session.stop_writing();

  for (const journal::Session::Undelivered& entry : saved.undelivered()) {
    std::vector<core::SharedBundle> bundles;
    for (const std::uint64_t number : entry.bundles()) bundles.push_back(bundle_at(number));
    session.undelivered_.push_back({entry.source(), std::move(bundles), entry.reply_end()});
  }
  if (session.expelled) return;
  session.open_calls_ = static_cast<std::size_t>(saved.waiting_size());
  for (journal::Session::WaitingCall& entry : *saved.mutable_waiting())
    waiting_calls.emplace(entry.since_ns(), std::pair(saved.peer(), std::move(*entry.mutable_request())));
}

std::vector<core::Hold> Restorer::storages_in(const std::string& table) {
  std::vector<core::Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(table))
    check(holds.emplace_back(storage_of(spec)) != nullptr, "storage");
  return holds;
}

const core::SharedBundle& Restorer::bundle_at(std::uint64_t number) const {
  check(number < bundles_.size(), "value");
  return bundles_[number];
}

base::SharedFd Restorer::file_named(const std::string& name) const {
  base::SharedFd file = files_(name);
  check(file != nullptr, "descriptor");
  return file;
}

void Restorer::check_connected(core::PeerId peer) const {
  check(registry_.peers_.contains(peer) && !ghosts.contains(peer), "client");
}

}  // namespace tensorbus::journal
