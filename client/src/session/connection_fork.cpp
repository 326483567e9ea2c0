#include <sys/socket.h>

#include <array>
#include <memory>

#include "client/src/session/connection.h"
#include "proto/bundle.h"

// A child's holds must exist before its parent can release anything. The parent asks for them on its own
// stream before the fork, so the broker meets that request first, and no reply is needed.
namespace tensorbus::detail {
namespace {

bool is_inherited(const Endpoint& endpoint) {
  return endpoint.opened && !endpoint.closed && endpoint.role != wire::Open::SUBSCRIBER;
}

}  // namespace

void Connection::before_fork() noexcept {
  mutex_.lock();
  if (lost_ || !greeted_) return;
  for (std::uint64_t era = era_ - 1; era != era_ && !lost_;) {
    era = era_;
    pass_storages_on();
    request_fork();
    // The parent could be killed right after the fork, so the kernel must have all of this now.
    while (!lost_ && transport_->has_backlog()) {
      pollfd socket = transport_->interest();
      poll(&socket, 1, transport_->must_retry() ? 2 : -1);
      read_events();
    }
  }
}

// This also registers the storages that were never sent, so that only the broker can free them from now on.
void Connection::pass_storages_on() {
  constexpr std::size_t most_bytes_in_a_frame = 1 << 20;
  wire::Request request;
  for (const auto& [id, storage] : ledger_.storages()) {
    // A child cannot use a GPU, and a loader's worker must not keep its memory.
    if (storage->weak_from_this().expired() || storage->spec.kind == StorageKind::cuda) continue;
    storage->holds = std::max<std::uint64_t>(storage->holds, 1);
    proto::append_storage(*request.mutable_inherit(), storage->spec);
    if (request.inherit().size() < most_bytes_in_a_frame) continue;
    transport_->queue(request);
    request.Clear();
  }
  if (request.has_inherit()) transport_->queue(request);
}

void Connection::request_fork() {
  base::SharedFd brokers_end;
  if (std::array<int, 2> ends{}; socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    child_socket_ = base::Fd(ends[0]);
    brokers_end = std::make_shared<base::Fd>(ends[1]);
  }
  wire::Request request;
  wire::Fork& fork = *request.mutable_fork();
  for (const auto& [id, endpoint] : endpoints_) {
    if (is_inherited(*endpoint)) fork.add_handles(id);
  }
  post(request, {}, std::move(brokers_end));
}

void Connection::after_fork_in_parent() noexcept {
  child_socket_ = base::Fd();
  mutex_.unlock();
}

void Connection::after_fork_in_child() noexcept {
  // The other threads are gone: nobody waits, and there is no housekeeper to join.
  changes_.forget_sleepers();
  if (housekeeper_) std::construct_at(housekeeper_.get());
  housekeeper_.reset();
  has_poller_ = false;
  housekeeper_parked_ = false;
  calls_.clear();

  // The parent's socket, left open here, would hide the parent's death. But a parent that has lost its
  // connection could ask for no holds, and if the broker still runs, that socket is all that keeps the old
  // ones.
  if (!lost_) {
    transport_.reset();
    old_sockets_.clear();
  }
  for (base::Fd* file : std::exchange(unshared_files_, {})) *file = base::Fd();
  arena_ = Arena();
  device_arena_ = cuda::Arena();
  // Dropping the loans would free GPU memory, which only the parent can do.
  std::ignore = std::exchange(lender_, std::make_unique<cuda::Lender>()).release();
  try {
    become_child();
  } catch (const Error& failure) {
    // Not through lose(), which would raise signals that may still be the parent's.
    lost_ = lost_.value_or(base::error(
        ErrorCode::broker_lost, "this forked process has no connection to the broker: {}", failure.what()));
  }
  mutex_.unlock();
}

void Connection::become_child() {
  if (child_socket_) transport_.emplace(std::move(child_socket_));
  ledger_.start_anew();
  poller_signal_.detach_from_parent();
  housekeeper_signal_.detach_from_parent();

  watched_endpoints_ = 0;
  for (const auto& [id, endpoint] : endpoints_) {
    endpoint->opened = is_inherited(*endpoint);
    endpoint->closed = !endpoint->opened;
    endpoint->calls_in_flight = 0;
    endpoint->sent = 0;
    endpoint->limit = 0;
    endpoint->late_refusal.reset();
    if (!endpoint->readable) continue;
    // The first try_recv starts the housekeeper, which keeps this up to date from then on.
    endpoint->readable->detach_from_parent();
    endpoint->readable->raise();
    if (endpoint->opened) ++watched_endpoints_;
  }
  std::erase_if(endpoints_, [](const auto& entry) { return entry.second->closed; });

  if (!transport_) throw base::system_failure("make a socket pair", EMFILE);
  wire::Request request;
  describe_process(*request.mutable_rename());
  notify(request);
}

}  // namespace tensorbus::detail
