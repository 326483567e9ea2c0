#include "client/src/session/rejoin.h"

#include <set>

#include "base/errors.h"
#include "base/unix_socket.h"
#include "client/src/cuda/finisher.h"
#include "client/src/session/greeting.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

void Rejoiner::note_greeted(const wire::Welcome& welcome) {
  first_broker_id_ = first_broker_id(welcome);
  current_broker_id_ = welcome.broker_id();
}

// The successor of a crashed broker only stops writing to the old socket, and a broker that stops closes it.
// But one that crashes before it has stored a new socket closes that too, before it has said anything.
bool Rejoiner::has_broker_stopped() {
  constexpr int most_silent_rejoins = 5;
  silent_rejoins_ = link_.transport().has_received() ? 0 : silent_rejoins_ + 1;
  return link_.transport().is_hung_up() && (silent_rejoins_ == 0 || silent_rejoins_ > most_silent_rejoins);
}

void Rejoiner::on_end_of_stream() try {
  const Error stopped = base::error(ErrorCode::broker_lost, "the broker has stopped");
  if (!retries_until_ && has_broker_stopped()) return link_.lose(stopped);
  if (std::optional<base::Fd> socket = base::connect_without_waiting(socket_)) {
    retries_until_.reset();
    return *socket ? rejoin(std::move(*socket)) : link_.lose(stopped);
  }
  retries_until_ = retries_until_.value_or(Clock::now() + base::connect_patience);
  if (Clock::now() >= *retries_until_) throw base::system_failure("connect", EAGAIN);
  link_.transport().suspend();
} catch (const Error& failure) {
  link_.lose(
      base::error(ErrorCode::broker_lost, "the broker has restarted, and this process {}", failure.what()));
}

void Rejoiner::rejoin(base::Fd socket) {
  if (first_broker_id_) old_sockets_.push_back(std::make_shared<base::Fd>(link_.transport().take_socket()));
  const std::vector<proto::HandleId> abandoned = link_.calls().forget_abandoned();
  link_.restart(std::move(socket));
  if (!first_broker_id_) return;

  memory_.after_crash();
  call_unattended(hello_request(), [this](const wire::Reply& reply) REQUIRES(connection_lock) {
    if (first_broker_id(reply.welcome()) == first_broker_id_)
      current_broker_id_ = reply.welcome().broker_id();
  });
  register_storages();
  for (const SharedHandle& handle : handles_.after_crash(abandoned)) open_again(handle);
  wire::Request ping;
  ping.mutable_ping();
  call_unattended(ping, [this](const wire::Reply& /*all has been read*/) REQUIRES(connection_lock) {
    cuda::after_device_work([doomed = std::exchange(old_sockets_, {})] {});
  });
  link_.transport().send_queued();
}

void Rejoiner::register_storages() {
  wire::Request request;
  wire::Rejoin& rejoin = *request.mutable_rejoin();
  const auto send = [&]() REQUIRES(connection_lock) {
    rejoin.set_first_broker_id(*first_broker_id_);
    link_.queue(request);
    rejoin.Clear();
  };

  // A loan that only others hold is registered and given back at once, so that its return is still reported.
  std::set<proto::SegmentId> in_use;
  for (const auto& [id, loan] : memory_.lender.loans()) {
    if (in_use.insert(loan.spec.segment).second) rejoin.add_lent(loan.spec.segment);
    if (memory_.storages.contains(id)) continue;
    proto::append_storage(*rejoin.mutable_storages(), loan.spec);
    memory_.releases.add(id, 1);
  }
  send();
  // Those with bytes are registered even if they were never sent, since their segments will have no owner
  // that could register them later.
  memory_.storages.send_all(
      [&](const proto::StorageSpec& spec, bool was_sent) {
        in_use.insert(spec.segment);
        return was_sent || spec.segment != proto::no_segment;
      },
      [&](std::string& table) REQUIRES(connection_lock) {
        rejoin.mutable_storages()->swap(table);
        send();
      });
  for (const proto::SegmentId segment : memory_.segments.keep_only(in_use)) rejoin.add_mapped(segment);
  send();
  memory_.queue_releases();
}

void Rejoiner::open_again(const SharedHandle& handle) {
  wire::Request request;
  wire::Open& open = *request.mutable_open();
  open.set_handle(handle->id);
  open.set_role(handle->role);
  open.set_name(handle->name);
  open.set_capacity(handle->capacity);
  open.set_drop_oldest(handle->drops_oldest);
  open.set_rejoin(handle->serial);
  open.set_again(true);
  call_unattended(request, [this, handle](const wire::Reply& reply) REQUIRES(connection_lock) {
    handle->serial = reply.serial();
    if (!reply.has_failure()) return;
    link_.lose(base::error(ErrorCode::broker_lost, "the restarted broker refuses a handle: {}",
                           reply.failure().message()));
  });
  request.set_watch(handle->id);
  if (handle->readable) link_.queue(request);
}

void Rejoiner::call_unattended(wire::Request request, Calls::ReplyHandler on_reply) {
  link_.calls().start_unattended(request, std::move(on_reply));
  link_.queue(request);
}

// They would hide the parent's death, but for a lost connection they are all that keeps its holds.
void Rejoiner::after_fork_in_child() {
  if (!link_.is_lost()) old_sockets_.clear();
}

}  // namespace tensorbus::detail
