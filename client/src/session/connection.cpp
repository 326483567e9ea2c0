#include "client/src/session/connection.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "client/src/session/connections.h"
#include "proto/failure.h"
#include "proto/protocol_error.h"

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

Error broker_gone() { return base::error(ErrorCode::broker_lost, "the broker has stopped"); }

}  // namespace

Wait::Wait(Timeout timeout, const bool& is_closed)
    : deadline(never),
      blocks(timeout.duration() != 0ns),
      ends_on_signal(timeout.ends_on_signal()),
      closed(is_closed) {
  if (const auto duration = timeout.duration()) deadline = Clock::now() + *duration;
}

Connection::Connection(base::Fd socket, std::filesystem::path path)
    : transport_(std::in_place, std::move(socket)), path_(std::move(path)) {}

Connection::~Connection() {
  stop_housekeeper();
  // The broker would keep a GPU's storages for a while, in case this process were dying.
  if (const Lock held = lock(); !lost_) {
    queue_releases();
    send_queued();
  }
  unregister_connection(*this, [this] {
    transport_.reset();
    old_sockets_.clear();
  });
}

void Connection::describe_process(wire::Process& process) {
  process.set_pid(static_cast<std::uint32_t>(getpid()));
  process.set_program(program_invocation_short_name);
}

void Connection::write_hello(wire::Request& request) {
  request.mutable_hello()->set_version(proto::protocol_version);
  request.mutable_hello()->set_features(proto::all_features);
  describe_process(*request.mutable_hello()->mutable_process());
}

void Connection::greet() {
  wire::Request request;
  write_hello(request);
  Lock held = lock();
  const bool closed = false;
  Wait wait(no_wait, closed);
  const wire::Welcome welcome = despite_crashes([&] { return call(held, request, wait).welcome(); });
  first_broker_id_ = welcome.broker_id() - welcome.crashes();
  broker_id_ = welcome.broker_id();
  features_ = welcome.features();
  greeted_ = true;
}

Lock Connection::lock_for_call() {
  Lock held = lock();
  if (!lost_) start_housekeeper();
  throw_if_lost();
  in_use_ = true;
  return held;
}

Lock Connection::lock_for_cuda() {
  Lock held = lock_for_call();
  if (!has_feature(proto::feature_cuda)) {
    throw base::error(ErrorCode::unavailable, "this broker is too old for CUDA. Upgrade tensorbusd.");
  }
  return held;
}

void Connection::throw_if_lost() const {
  if (lost_) throw Error(*lost_);
}

wire::Reply Connection::call(Lock& lock, wire::Request& request, std::span<const SharedStorage> mentioned,
                             base::SharedFd descriptor) {
  throw_if_lost();
  request.set_id(++last_request_);
  const auto pending = calls_.try_emplace(request.id()).first;
  pending->second.outlasts_crash = request.has_token();
  post(request, mentioned, std::move(descriptor));
  wait_until(lock, never, [&] { return pending->second.is_over(); });
  return take_reply(pending);
}

wire::Reply Connection::call(Lock& lock, wire::Request& request, Wait& wait,
                             const std::shared_ptr<Endpoint>& source) {
  if (source && source->calls_in_flight > 1) await_abandoned_calls(lock, wait, source);
  throw_if_lost();
  request.set_id(++last_request_);
  const auto pending = calls_.try_emplace(request.id()).first;
  const auto answered = [&] { return pending->second.is_over(); };
  post(request);
  if (wait.blocks) {
    wait.cancelled = false;
    pending->second.wait = &wait;
    wait_until(lock, wait, [&] { return answered() || wait.closed; });
    end_wait(*pending);
  }
  const bool heard = hear_from_broker(lock, wait, answered);
  if (!heard) {
    cancel(request.id());
    pending->second.abandoned = true;
    pending->second.source = source;
    if (source) ++source->calls_in_flight;
  }
  if (wait.cancelled && wait.closed && (!pending->second.reply || pending->second.reply->bundles().empty())) {
    if (heard) calls_.erase(pending);
    throw base::error(ErrorCode::closed, "the handle was closed during the wait");
  }
  if (!heard) throw silent_broker();
  return take_reply(pending);
}

// The broker decides between the answer and the cancellation, so nothing is lost between the two.
void Connection::end_wait(PendingCalls::value_type& pending) {
  Wait* const wait = std::exchange(pending.second.wait, nullptr);
  if (wait == nullptr || pending.second.is_over()) return;
  wait->cancelled = true;
  cancel(pending.first);
}

void Connection::end_closed_waits(const Lock& /*held*/) {
  for (auto& pending : calls_) {
    if (pending.second.wait != nullptr && pending.second.wait->closed) end_wait(pending);
  }
  wake_waiters();
}

// False if the broker stays silent. If it has gone, the caller finds that out next.
template <typename Condition>
bool Connection::hear_from_broker(Lock& lock, const Wait& wait, const Condition& done) {
  return wait_while_moving(lock, wait.blocks ? patience_after_a_wait : patience_without_a_wait, done) ||
         lost_;
}

// What an abandoned call brings must be back in its queue before the next call takes from it.
void Connection::await_abandoned_calls(Lock& lock, Wait& wait, const std::shared_ptr<Endpoint>& source) {
  const auto settled = [&] {
    return std::ranges::none_of(calls_, [&](const auto& pending) { return pending.second.source == source; });
  };
  wait_until(lock, wait, [&] { return settled() || wait.closed; });
  if (!hear_from_broker(lock, wait, settled)) throw silent_broker();
  if (source->must_report_crash) throw Crash();
}

wire::Reply Connection::take_reply(PendingCalls::iterator pending) {
  const bool crashed = pending->second.crashed;
  std::optional<wire::Reply> reply = std::move(calls_.extract(pending).mapped().reply);
  if (crashed && !lost_) throw Crash();
  if (!reply) throw Error(lost_.value_or(broker_gone()));
  if (reply->has_failure() && reply->unseen_devices().empty()) throw proto::read_failure(reply->failure());
  return std::move(*reply);
}

void Connection::cancel(proto::RequestId id) {
  wire::Request request;
  request.set_cancel(id);
  notify(request);
}

void Connection::send(Lock& lock, const wire::Request& request, std::span<const SharedStorage> mentioned,
                      const Wait& wait) {
  throw_if_lost();
  const std::uint64_t end = post(request, mentioned);
  const auto sent = [&, era = era_] {
    if (era != era_) throw Crash();
    return transport_->has_sent(end);
  };
  wait_until(lock, wait.deadline, [&] { return sent() || wait.closed; });
  if (wait_while_moving(lock, patience_without_a_wait, sent)) return;
  throw_if_lost();
  // Not a timeout, after which a caller would rightly send the value again.
  throw base::error(ErrorCode::unavailable,
                    "the broker does not read, and may be stopped. The value is still delivered if it goes "
                    "on while this process is connected.");
}

void Connection::notify(const wire::Request& request) {
  if (!lost_) post(request);
}

std::uint64_t Connection::post(const wire::Request& request, std::span<const SharedStorage> mentioned,
                               base::SharedFd descriptor) {
  queue_releases();
  const std::uint64_t end = transport_->queue(request, std::move(descriptor));
  for (const SharedStorage& storage : mentioned) storage->holds = std::max<std::uint64_t>(storage->holds, 1);
  send_queued();
  if (transport_->has_backlog()) {
    wake_waiters();
    note_chore();
  }
  return end;
}

void Connection::queue_releases() {
  if (const wire::Request* releases = ledger_.releases()) {
    transport_->queue(*releases);
    ledger_.clear_releases();
  }
}

void Connection::send_queued() {
  if (!lost_ && transport_->has_backlog()) transport_->send_queued();
}

bool Connection::receive_once() {
  if (lost_) return false;
  try {
    const auto bytes = transport_->receive([this](wire::Event& event, base::Fd descriptor) {
      if (!lost_) handle(event, std::move(descriptor));
    });
    if (!bytes && !lost_ && !rejoin()) lose(broker_gone());
    return bytes > 0U;
  } catch (const proto::ProtocolError& violation) {
    lose(violation);
    return false;
  }
}

void Connection::read_events() {
  const bool had_backlog = !lost_ && transport_->has_backlog();
  send_queued();
  bool received = false;
  while (receive_once()) received = true;
  if (received || had_backlog) wake_waiters();
}

void Connection::sync(Lock& lock) {
  wire::Request request;
  request.mutable_sync();
  despite_crashes([&] { call(lock, request); });
}

void Connection::wake_waiters() {
  changes_.announce();
  if (has_poller_) poller_signal_.raise();
}

template <typename Condition>
bool Connection::wait_until(Lock& lock, Clock::time_point deadline, const Condition& done) {
  while (!done()) {
    if (lost_ || (deadline != never && Clock::now() >= deadline)) return false;
    wait_once(lock, deadline);
  }
  return true;
}

template <typename Condition>
void Connection::wait_until(Lock& lock, Wait& wait, const Condition& done) {
  while (!done() && !lost_ && (wait.deadline == never || Clock::now() < wait.deadline)) {
    const bool signalled = wait_once(lock, wait.deadline);
    if (!wait.ends_on_signal || done()) continue;
    // A handler that ran while this thread was awake leaves no trace, so any wake-up may have hidden one.
    wait.deadline = std::min(wait.deadline, Clock::now() + (signalled ? 0ms : 50ms));
  }
}

bool Connection::wait_once(Lock& lock, Clock::time_point deadline) {
  if (has_poller_) return changes_.wait(lock, deadline);
  has_poller_ = true;
  const bool signalled = sleep(lock, poller_signal_, true, deadline);
  has_poller_ = false;
  send_queued();
  receive_once();
  changes_.announce();
  return signalled;
}

template <typename Condition>
bool Connection::wait_while_moving(Lock& lock, Clock::duration patience, const Condition& done) {
  while (!done()) {
    const std::uint64_t before = transport_->progress();
    if (wait_until(lock, Clock::now() + patience, done)) break;
    // This process may have been the one that was stopped.
    read_events();
    if (!done() && (lost_ || transport_->progress() == before)) return false;
  }
  return true;
}

bool Connection::sleep(Lock& lock, EventFlag& flag, bool listening, Clock::time_point deadline) {
  std::array<pollfd, 2> watched{{{flag.descriptor(), POLLIN, 0}, {-1, 0, 0}}};
  if (listening) watched[1] = transport_->interest();
  if (listening && transport_->must_retry()) deadline = std::min(deadline, Clock::now() + 2ms);
  timespec left{};
  if (deadline != never) left = to_timespec(std::max(deadline - Clock::now(), Clock::duration::zero()));
  lock.unlock();
  const bool signalled =
      ppoll(watched.data(), watched.size(), deadline == never ? nullptr : &left, nullptr) < 0;
  lock.lock();
  flag.clear();
  return signalled;
}

}  // namespace tensorbus::detail
