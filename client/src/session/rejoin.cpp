#include <set>

#include "base/unix_socket.h"
#include "client/src/cuda/finisher.h"
#include "client/src/session/connection.h"
#include "proto/bundle.h"
#include "proto/failure.h"

// Nothing here waits for the new broker. All that it needs to know goes ahead of any other request, in one
// stream.
namespace tensorbus::detail {

bool Connection::rejoin() {
  // A broker that crashes before it has stored a socket hangs up as one that has stopped does, but says
  // nothing first.
  constexpr int most_silent_rejoins = 5;
  silent_rejoins_ = transport_->has_received() ? 0 : silent_rejoins_ + 1;
  const bool has_stopped =
      transport_->is_hung_up() && (silent_rejoins_ == 0 || silent_rejoins_ > most_silent_rejoins);
  if (has_stopped || (greeted_ && !has_feature(proto::feature_rejoin))) return false;
  base::Fd socket;
  try {
    socket = base::connect_if_listening(path_);
  } catch (const Error& failure) {
    lose(
        base::error(ErrorCode::broker_lost, "the broker has restarted, and this process {}", failure.what()));
  }
  if (!socket) return false;

  if (greeted_) old_sockets_.push_back(std::make_shared<base::Fd>(transport_->take_socket()));
  transport_.emplace(std::move(socket));
  ++era_;
  fail_calls();
  wake_waiters();
  housekeeper_signal_.raise();
  if (!greeted_) return true;

  punch_idle_pieces();
  arena_ = Arena();
  device_arena_ = cuda::Arena();
  ledger_.clear_releases();
  wire::Request request;
  write_hello(request);
  call_without_waiting(request, [this](const wire::Reply& reply) {
    if (reply.welcome().broker_id() - reply.welcome().crashes() == first_broker_id_)
      broker_id_ = reply.welcome().broker_id();
  });
  register_again();
  std::erase_if(endpoints_,
                [](const auto& entry) { return entry.second->closed && entry.second->calls_in_flight == 0; });
  for (const auto& [id, endpoint] : endpoints_) open_again(endpoint);
  request.mutable_ping();
  call_without_waiting(request, [this](const wire::Reply& /*confirmation*/) {
    // Storages that were dropped before the crash are not registered again, and queued work may still read
    // them.
    cuda::after_device_work([doomed = std::exchange(old_sockets_, {})] {});
  });
  send_queued();
  return true;
}

// A reply that has come is of no use either: the holds, credit or quota in it were the old broker's.
void Connection::fail_calls() {
  std::erase_if(calls_, [](const auto& entry) {
    const PendingCall& pending = entry.second;
    if (pending.abandoned && pending.source) --pending.source->calls_in_flight;
    return pending.abandoned;
  });
  for (auto& [id, pending] : calls_) {
    if (pending.reply && pending.outlasts_crash) continue;
    pending.reply.reset();
    pending.crashed = true;
  }
}

// This is the last chance: nobody else knows that they are free, and their segments take no more storages.
void Connection::punch_idle_pieces() {
  for (const Arena::IdlePieces& idle : arena_.take_idle(0))
    std::ignore = ledger_.mapping(idle.segment)->punch(idle.pieces);
}

void Connection::register_again() {
  constexpr std::size_t most_bytes_in_a_frame = 1 << 20;
  wire::Request request;
  wire::Rejoin& rejoin = *request.mutable_rejoin();
  const auto flush = [&] {
    rejoin.set_first_broker_id(first_broker_id_);
    transport_->queue(request);
    rejoin.Clear();
  };
  std::set<proto::SegmentId> in_use;
  const auto add = [&](const proto::StorageSpec& spec, bool is_lent) {
    if (spec.segment != proto::no_segment && in_use.insert(spec.segment).second) {
      if (is_lent) rejoin.add_lent(spec.segment);
      if (ledger_.has_segment(spec.segment)) rejoin.add_mapped(spec.segment);
    }
    proto::append_storage(*rejoin.mutable_storages(), spec);
    if (rejoin.storages().size() >= most_bytes_in_a_frame) flush();
  };

  // A loan that only others hold is registered and given back, so that its return is still reported.
  for (const auto& [id, loan] : lender_->loans()) {
    add(loan.spec, true);
    if (!ledger_.storages().contains(id)) ledger_.release(loan.spec, 1);
  }
  // Those that were never sent too, since their segments will have no owner to register them later.
  for (const auto& [id, storage] : ledger_.storages()) {
    storage->era = era_;
    if (storage->holds == 0 && storage->spec.segment == proto::no_segment) continue;
    storage->holds = 1;
    if (!lender_->loans().contains(id)) add(storage->spec_now(), false);
  }
  flush();
  queue_releases();
  ledger_.keep_only_segments(in_use);
}

void Connection::open_again(const std::shared_ptr<Endpoint>& endpoint) {
  endpoint->sent = 0;
  endpoint->limit = 0;
  if (!endpoint->opened) return;
  endpoint->dropped_before_crash += std::exchange(endpoint->dropped, 0);
  // It is a topic's subscribers that are told.
  endpoint->must_report_crash = endpoint->role != wire::Open::PUBLISHER;

  wire::Request request;
  wire::Open& open = *request.mutable_open();
  open.set_handle(endpoint->id);
  open.set_role(endpoint->role);
  open.set_name(endpoint->name);
  open.set_capacity(endpoint->capacity);
  open.set_drop_oldest(endpoint->drops_oldest);
  open.set_rejoin(endpoint->serial);
  open.set_again(true);
  call_without_waiting(request, [this, endpoint](const wire::Reply& reply) {
    endpoint->serial = reply.serial();
    if (reply.has_failure())
      lose(base::error(ErrorCode::broker_lost, "the restarted broker refuses a handle: {}",
                       reply.failure().message()));
  });
  if (!endpoint->readable) return;
  endpoint->readable->raise();
  request.Clear();
  request.set_watch(endpoint->id);
  transport_->queue(request);
}

void Connection::call_without_waiting(wire::Request& request,
                                      std::function<void(const wire::Reply&)> on_reply) {
  request.set_id(++last_request_);
  PendingCall& pending = calls_[request.id()];
  pending.abandoned = true;
  pending.on_reply = std::move(on_reply);
  transport_->queue(request);
}

}  // namespace tensorbus::detail
