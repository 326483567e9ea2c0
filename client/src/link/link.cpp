#include "client/src/link/link.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "proto/failure.h"

namespace tensorbus::detail {
namespace {

using namespace std::chrono_literals;

// How long a broker may be silent, as a stopped one is, before a call with a timeout gives up on it.
// A call that never meant to wait allows more, because the broker may be busy with a large value.
constexpr auto patience_after_a_wait = 1s;
constexpr auto patience_without_a_wait = 10s;

Error silent_broker() {
  return base::error(ErrorCode::timeout, "the broker does not answer, and may be stopped");
}

}  // namespace

void Link::begin_call() {
  owner_.on_call();
  throw_if_lost();
}

wire::Reply Link::call(wire::Request& request, base::SharedFd descriptor, Aftermath aftermath) {
  throw_if_lost();
  if (const ParkedCall* parked = ParkedCall::of_this_thread(); parked != nullptr && !parked->has_resumed)
    throw would_block();
  calls_.start(request);
  post(request, std::move(descriptor));
  try {
    wait_until(
        never, [&]() REQUIRES(connection_lock) { return calls_.is_over(request.id()); }, true);
  } catch (const Error&) {
    give_up(request.id(), std::move(aftermath));
    throw;
  }
  return take_reply(request.id());
}

wire::Reply Link::call(wire::Request& request, Wait& wait, proto::HandleId source) {
  if (ParkedCall* parked = ParkedCall::of_this_thread()) return resume_or_park(*parked, request, source);
  if (source != 0 && calls_.has_abandoned(source)) await_abandoned_calls(wait, source);
  throw_if_lost();
  calls_.start(request);
  post(request);
  return await_reply(request.id(), wait, source);
}

wire::Reply Link::greet(wire::Request& hello, Wait& wait) {
  // There may be no other room for the mark's file.
  spare_ = {};
  calls_.start(hello);
  base::SharedFd marks_file;
  std::tie(marks_file, marks_.emplace_back()) = make_mark();
  post(hello, std::move(marks_file));
  spare_ = make_spare();
  return await_reply(hello.id(), wait, 0);
}

wire::Reply Link::await_reply(proto::RequestId id, Wait& wait, proto::HandleId source) {
  const Condition is_answered = [this, id]() REQUIRES(connection_lock) { return calls_.is_over(id); };
  bool has_heard = false;
  try {
    if (wait.blocks) {
      calls_.begin_wait(id, wait);
      wait_until(wait, is_answered);
      calls_.end_wait(id);
    }
    has_heard = hear_from_broker(wait, is_answered);
  } catch (const Error&) {
    give_up(id, {source});
    throw;
  }
  const bool was_closed = wait.cancelled && wait.is_closed() && !calls_.brought_values(id);
  if (has_heard && !was_closed) return take_reply(id);
  give_up(id, {source});
  throw was_closed ? base::error(ErrorCode::closed, "the handle was closed during the wait")
                   : silent_broker();
}

// An abandoned receive may yet bring value 1, which then goes back to its queue. If the next receive did not
// wait for that, it could take value 2 first.
void Link::await_abandoned_calls(Wait& wait, proto::HandleId source) {
  const Condition is_settled = [&]() REQUIRES(connection_lock) { return !calls_.has_abandoned(source); };
  wait_until(wait, is_settled);
  if (!hear_from_broker(wait, is_settled)) throw silent_broker();
}

wire::Reply Link::take_reply(proto::RequestId id) {
  std::optional<wire::Reply> reply = calls_.finish(id);
  if (!reply) throw Error(*lost_);
  if (reply->has_failure() && reply->unseen_devices().empty()) throw proto::read_failure(reply->failure());
  return std::move(*reply);
}

void Link::give_up(proto::RequestId id, Aftermath aftermath) {
  if (!calls_.is_over(id) && !lost_) {
    if (aftermath.source != 0) owner_.keep_handle(aftermath.source);
    return calls_.abandon(id, aftermath.source, std::move(aftermath.undo));
  }
  std::optional<wire::Reply> reply = calls_.finish(id);
  if (!reply) return;
  calls_.cancel(id);
  aftermath.undo ? aftermath.undo(*reply) : owner_.on_late_reply(*reply, aftermath.source);
}

void Link::call_unattended(wire::Request& request, Calls::ReplyHandler on_reply, base::SharedFd descriptor) {
  if (lost_) return;
  calls_.start_unattended(request, std::move(on_reply));
  post(request, std::move(descriptor));
}

// The broker may cut a handle's credit at any time, and takes only so much that was on its way by then.
void Link::await_short_queue(Wait& wait) {
  constexpr std::size_t most_queued_bytes = 16 << 20;
  if (ParkedCall* parked = ParkedCall::of_this_thread()) return await_output(*parked);
  if (lost_ || transport_->backlog() <= most_queued_bytes) return;
  const Condition is_short = [this]() REQUIRES(connection_lock) {
    return transport_->backlog() <= most_queued_bytes;
  };
  wait_until(wait, is_short);
  if (!hear_from_broker(wait, is_short)) throw silent_broker();
}

void Link::send(const wire::Request& request, const Wait& wait) {
  throw_if_lost();
  const std::uint64_t end = post(request);
  if (transport_->has_sent(end) || ParkedCall::of_this_thread() != nullptr) return;
  const Condition is_sent = [&]() REQUIRES(connection_lock) { return transport_->has_sent(end); };
  wait_until(wait.deadline, [&] { return is_sent() || wait.is_closed(); });
  if (wait_while_moving(patience_without_a_wait, is_sent)) return;
  throw_if_lost();
  // Not a timeout, after which a caller would rightly send the value again.
  throw base::error(ErrorCode::unavailable,
                    "the broker does not read, and may be stopped. The value is still delivered if it goes "
                    "on while this process is connected.");
}

void Link::notify(const wire::Request& request) {
  if (!lost_) post(request);
}

void Link::queue(const wire::Request& request, base::SharedFd descriptor) {
  if (!lost_) transport_->queue(request, std::move(descriptor));
}

std::uint64_t Link::post(const wire::Request& request, base::SharedFd descriptor) {
  owner_.on_request();
  const bool was_stalled = transport_->is_stalled();
  const std::uint64_t end = transport_->queue(request, std::move(descriptor));
  write_queued();
  // Another thread may wait for what has just been written ahead of this request.
  if (was_stalled) waiter_.note_change();
  if (transport_->has_backlog()) {
    // Whoever polls the socket must now wait for room in it too.
    waiter_.note_change();
    note_chore();
  }
  return end;
}

void Link::write_queued() {
  if (!lost_ && transport_->has_backlog()) transport_->send_queued();
}

bool Link::read_once() try {
  if (lost_) return false;
  const auto bytes = transport_->receive([this](wire::Event& event, base::Fd file) REQUIRES(connection_lock) {
    if (lost_) return;
    if (!event.has_reply()) return owner_.on_event(event, std::move(file));
    const std::optional<proto::HandleId> source = calls_.answer(*event.mutable_reply());
    if (!source) return;
    owner_.on_late_reply(*event.mutable_reply(), *source);
    if (*source != 0) owner_.let_go_of_handle(*source);
  });
  if (!bytes) {
    lose(Error(ErrorCode::broker_lost, transport_->is_closed()
                                           ? "this process has closed the descriptor of its connection. Its "
                                             "tensors stay valid, and connect() makes a new one."
                                           : "the broker has stopped"));
  }
  return bytes > 0U;
} catch (const proto::ProtocolError& violation) {
  lose(violation);
  return false;
}

void Link::read_events() {
  bool has_moved = !lost_ && transport_->has_backlog();
  write_queued();
  while (read_once()) has_moved = true;
  if (has_moved) waiter_.note_change();
}

// A broker that stopped less than this long ago could as well have stopped just after the call.
void Link::read_events_now_and_then() {
  constexpr auto period = 100us;
  if (const Clock::time_point now = Clock::now(); now - last_reading_ >= period) {
    last_reading_ = now;
    read_events();
  }
}

void Link::sync() {
  wire::Request request;
  request.mutable_sync();
  call(request);
}

void Link::end_closed_waits() {
  calls_.end_closed_waits();
  owner_.on_waits_ended();
  wake_parked_calls();
  waiter_.note_change();
}

void Link::rest(const EventFlag& flag, bool listens, Clock::time_point deadline) {
  const bool needs_socket = !lost_ && (listens || transport_->has_backlog());
  waiter_.poll_beside(flag, needs_socket ? &*transport_ : nullptr, deadline);
}

bool Link::wait_once(Clock::time_point deadline, const Condition& done, bool is_due_soon) {
  if (waiter_.has_poller()) return waiter_.sleep(deadline, done);
  const bool signalled = waiter_.poll(*transport_, deadline, is_due_soon);
  write_queued();
  read_once();
  waiter_.wake_finished();
  return signalled;
}

bool Link::wait_until(Clock::time_point deadline, const Condition& done, bool is_due_soon) {
  Interrupts interrupts(true);
  while (!done() && !lost_ && (deadline == never || Clock::now() < deadline)) {
    wait_once(std::min(deadline, interrupts.next()), done, is_due_soon);
    if (!done()) check(interrupts);
  }
  waiter_.pass_polling_on();
  return done();
}

void Link::wait_until(Wait& wait, const Condition& done) {
  const Condition is_over = [&] { return done() || wait.is_closed(); };
  Interrupts interrupts(!wait.ends_on_signal);
  while (!is_over() && !lost_ && (wait.deadline == never || Clock::now() < wait.deadline)) {
    const bool signalled = wait_once(std::min(wait.deadline, interrupts.next()), is_over);
    if (is_over()) break;
    wait.note_wake_up(signalled, Clock::now());
    check(interrupts);
  }
  waiter_.pass_polling_on();
}

void Link::check(Interrupts& interrupts) {
  if (!interrupts.is_due()) return;
  waiter_.pass_polling_on();
  // What the check runs may make calls of its own.
  ParkedCall* const parked = std::exchange(ParkedCall::of_this_thread(), nullptr);
  const bool has_come = interrupts.has_come(mutex_);
  ParkedCall::of_this_thread() = parked;
  if (has_come) throw Error(ErrorCode::interrupted, "the call was interrupted");
}

bool Link::wait_while_moving(Clock::duration patience, const Condition& done) {
  while (!done()) {
    const std::uint64_t before = transport_->progress();
    if (wait_until(Clock::now() + patience, done)) break;
    // The time may have run out because this process was stopped, with the broker's answer in the socket.
    read_events();
    if (!done() && (lost_ || transport_->progress() == before)) return false;
  }
  return true;
}

bool Link::hear_from_broker(const Wait& wait, const Condition& done) {
  return wait_while_moving(wait.blocks ? patience_after_a_wait : patience_without_a_wait, done) || lost_;
}

// The socket stays open, so that a broker which is still there keeps this process's holds.
void Link::lose(const Error& reason) {
  if (lost_) return;
  lost_ = reason;
  // By the time that these were closed, their numbers could be the program's own.
  if (transport_) transport_->drop_backlog();
  calls_.forget_abandoned();
  waiter_.wake_all();
  wake_parked_calls();
  owner_.on_lost();
}

void Link::lose(const proto::ProtocolError& violation) {
  lose(base::error(ErrorCode::broker_lost, "the broker broke the protocol: {}", violation.what()));
}

void Link::throw_if_lost() const {
  if (lost_) throw Error(*lost_);
}

base::CheckedFd Link::make_spare() { return base::CheckedFd(base::Fd(eventfd(0, EFD_CLOEXEC))); }

void Link::before_fork(const wire::Request& fork) {
  spare_ = {};
  wire::Request inherit;
  inherit.mutable_inherit();
  base::SharedFd marks_file;
  std::tie(marks_file, child_mark_) = make_mark();
  post(inherit, std::move(marks_file));

  base::SharedFd brokers_end;
  if (std::array<int, 2> ends{}; socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    child_socket_ = base::Fd(ends[0]);
    brokers_end = std::make_shared<base::Fd>(ends[1]);
  }
  post(fork, std::move(brokers_end));
  // The parent could be killed right after the fork, so the kernel must have the request now. This is the one
  // wait that keeps the lock: the child gets holds on what has been listed, so no thread may add a storage.
  while (!lost_ && transport_->has_backlog()) {
    pollfd socket = transport_->interest();
    if (socket.fd >= 0) poll(&socket, 1, transport_->must_retry() ? 2 : -1);
    read_events();
  }
}

void Link::after_fork_in_parent() {
  child_socket_ = base::Fd();
  child_mark_.reset();
  spare_ = {};
  if (!lost_) spare_ = make_spare();
}

void Link::after_fork_in_child() {
  ++forks_;
  ready_lists_.clear();
  loops_chores_.clear();
  calls_.after_fork_in_child();
  // The parent's socket and mark, left here, would hide the parent's death. But a parent that had lost its
  // connection could ask for no holds. If its broker still runs, those are all that keeps the old ones.
  if (!lost_) {
    transport_.reset();
    marks_.clear();
  }
  marks_.push_back(std::move(child_mark_));
  if (base::Fd socket = std::move(child_socket_); socket && !lost_)
    transport_.emplace(std::move(socket), mutex_);
  waiter_.after_fork_in_child();
  if (!transport_) throw base::system_failure("make a socket pair", EMFILE);
  if (!lost_) spare_ = make_spare();
}

}  // namespace tensorbus::detail
