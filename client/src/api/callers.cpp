#include <list>
#include <thread>

#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/handle_calls.h"
#include "client/src/session/inbox.h"

namespace tensorbus {
namespace detail {
namespace {

// One process's handles to a service. A forked child opens its own.
struct Caller {
  Caller(const std::shared_ptr<BusState>& bus, const std::string& name) REQUIRES(connection_lock)
      : answers(bus, open_at_broker(*bus, open_request(wire::Open::INBOX, name))),
        requests(bus, open_at_broker(*bus, request_for(*answers.handle))),
        inbox(std::make_shared<Inbox>(bus->memory, bus->connection->board_users(), answers.handle)),
        forks(bus->link.forks()) {
    inbox->on_overrun = [&link = bus->link, handle = requests.handle](proto::CallKey call)
                            REQUIRES(connection_lock) { withdraw(link, *handle, call); };
  }

  static wire::Open request_for(const Handle& answers) {
    wire::Open request = open_request(wire::Open::CALLER, answers.name);
    request.set_inbox(answers.serial);
    return request;
  }

  // The board's flag sends every worker to the broker, which reads this notice before it answers them.
  static void withdraw(Link& link, const Handle& handle, proto::CallKey call) REQUIRES(connection_lock) {
    if (!handle.is_at_broker()) return;
    if (handle.board_user) handle.board_user->note_put_back();
    wire::Request request;
    request.mutable_withdraw()->set_handle(handle.id);
    request.mutable_withdraw()->set_call(call.number);
    link.notify(request);
  }

  const HandleOwner answers;
  const HandleOwner requests;
  const std::shared_ptr<Inbox> inbox;
  const std::uint64_t forks;
  std::list<const CallState*> line;  // The calls that have had to wait for room, and are not sent yet.
};

}  // namespace

struct ServiceState {
  std::shared_ptr<Caller> caller() REQUIRES(connection_lock) {
    if (is_closed || bus->is_closed)
      throw base::error(ErrorCode::closed, "this handle to {} is closed", base::quote(name));
    if (opened && opened->forks == bus->link.forks()) return opened;
    // Once in a forked child, even a call that is not to wait does.
    ParkedCall* const parked = std::exchange(ParkedCall::of_this_thread(), nullptr);
    auto fresh = std::make_shared<Caller>(bus, name);
    ParkedCall::of_this_thread() = parked;
    // Another thread may have opened one, or closed this handle, meanwhile.
    if (!opened || opened->forks != fresh->forks) opened = std::move(fresh);
    if (is_closed) close();
    return opened;
  }

  void close() REQUIRES(connection_lock) {
    is_closed = true;
    bus->connection->handles().close(opened->requests.handle->id);
    bus->connection->handles().close(opened->answers.handle->id);
    bus->link.end_closed_waits();
  }

  const std::shared_ptr<BusState> bus;
  const std::string name;
  std::shared_ptr<Caller> opened{};
  bool is_closed = false;
};

struct CallState {
  enum class Stage : std::uint8_t { prepared, sent, over };

  explicit CallState(std::shared_ptr<Caller> its_caller) REQUIRES(connection_lock)
      : caller(std::move(its_caller)), bus(*caller->requests.bus), key(caller->inbox->begin_call()) {}
  CallState(const CallState&) = delete;
  CallState& operator=(const CallState&) = delete;
  ~CallState() {
    if (stage == Stage::over) return;
    const Lock lock(bus.link.mutex());
    end(false);
  }

  // Throws closed, as it does for a call that a forked child has inherited.
  void check_stage(Stage wanted) const REQUIRES(connection_lock) {
    if (stage == Stage::over || caller->forks != bus.link.forks())
      throw base::error(ErrorCode::closed, "the call has ended");
    if (stage != wanted) throw base::invalid("a call is sent once, and before its answer is taken");
  }

  void await_turn(Timeout timeout) REQUIRES(connection_lock) {
    Handle& handle = *caller->requests.handle;
    Wait wait = wait_on(handle, timeout);
    constexpr std::size_t least_burst = 64;
    const bool is_of_a_loop = ParkedCall::of_this_thread() != nullptr;
    handle.is_in_a_burst = is_of_a_loop && caller->inbox->open_calls() >= least_burst;
    // The calls of an event loop keep their own order, and a thread that waited for one could be the loop's.
    // A signal handler would wait for the call that it has interrupted.
    const bool passes_line = is_of_a_loop || std::ranges::count(caller->line, thread, &CallState::thread) > 0;
    if (!passes_line && (!caller->line.empty() || !has_room(bus, handle))) {
      place = caller->line.insert(caller->line.end(), this);
      const Link::Condition is_first = [this] { return caller->line.front() == this; };
      bus.link.wait_until(wait, is_first);
      bus.link.throw_if_lost();
      check_open(handle);
      if (!is_first()) throw base::error(ErrorCode::timeout, "service {} is full", base::quote(handle.name));
    }
    await_room(bus, handle, wait);
  }

  void leave_line() REQUIRES(connection_lock) {
    if (!place) return;
    caller->line.erase(*std::exchange(place, std::nullopt));
    if (!caller->line.empty()) bus.link.note_change();
  }

  void end(bool is_answered) REQUIRES(connection_lock) {
    const Stage reached = std::exchange(stage, Stage::over);
    if (reached == Stage::over || caller->forks != bus.link.forks()) return;
    leave_line();
    caller->inbox->end_call(key);
    if (reached != Stage::sent || is_answered) return;
    Caller::withdraw(bus.link, *caller->requests.handle, key);
    bus.link.note_change();
  }

  const std::shared_ptr<Caller> caller;
  const BusState& bus;
  const proto::CallKey key;
  const Clock::time_point made = Clock::now();
  const std::thread::id thread = std::this_thread::get_id();
  Stage stage = Stage::prepared;  // Only changed under the lock.
  std::optional<std::list<const CallState*>::iterator> place;
};

}  // namespace detail

using detail::CallState;

void Call::send(const Value& request, const SendOptions& options) {
  CallState& call = *state_;
  const proto::Envelope envelope{call.key, proto::Envelope::Kind::request, call.made.time_since_epoch()};
  detail::OutgoingValue outgoing(call.bus, request, options, envelope.with_text());
  const detail::CallLock lock(call.bus.link);
  call.check_stage(CallState::Stage::prepared);
  detail::Handle& handle = *call.caller->requests.handle;
  const auto note_outcome = [&]() REQUIRES(detail::connection_lock) {
    call.leave_line();
    if (!outgoing.may_arrive()) return;
    // Another thread may have cancelled the call meanwhile.
    if (call.stage == CallState::Stage::over)
      return detail::Caller::withdraw(call.bus.link, handle, call.key);
    call.stage = CallState::Stage::sent;
  };
  try {
    detail::call_on(call.bus, handle,
                    [&]() REQUIRES(detail::connection_lock) { outgoing.send(handle, options.timeout); });
  } catch (const Error&) {
    note_outcome();
    throw;
  }
  note_outcome();
}

std::optional<Call::Answer> Call::next(Timeout timeout) {
  using Kind = proto::Envelope::Kind;
  CallState& call = *state_;
  detail::Handle& handle = *call.caller->answers.handle;
  detail::Wait wait = detail::wait_on(handle, timeout);
  std::optional<detail::Inbox::Answer> answer;
  const detail::CallLock lock(call.bus.link);
  call.check_stage(CallState::Stage::sent);
  try {
    detail::call_on(call.bus, handle, [&]() REQUIRES(detail::connection_lock) {
      answer = call.caller->inbox->await(call.key, wait);
    });
  } catch (const Error&) {
    call.end(false);
    throw;
  }
  if (!answer) return std::nullopt;
  if (answer->kind == Kind::part) return Answer{std::move(answer->value), false};
  call.end(true);
  if (answer->kind == Kind::answer) return Answer{std::move(answer->value)};
  if (answer->kind == Kind::end) return Answer{};
  throw base::error(answer->kind == Kind::worker_lost ? ErrorCode::worker_lost : ErrorCode::remote_error,
                    "service {}: {}", base::quote(handle.name), answer->text);
}

void Call::cancel() {
  const detail::Lock lock(state_->bus.link.mutex());
  state_->end(false);
}

Service Bus::service(std::string_view name) {
  const auto service =
      std::make_shared<detail::ServiceState>(detail::ServiceState{state_, std::string(name)});
  const detail::BusLock lock(*state_);
  service->caller();
  return Service(service);
}

Call Service::prepare(Timeout timeout) {
  const detail::BusState& bus = *state_->bus;
  std::shared_ptr<CallState> call;  // It outlives the lock, which its end takes.
  const detail::CallLock lock(bus.link);
  call = std::make_shared<CallState>(state_->caller());
  detail::call_on(bus, *call->caller->requests.handle,
                  [&]() REQUIRES(detail::connection_lock) { call->await_turn(timeout); });
  return Call(call);
}

bool Service::has_room() {
  const detail::Lock lock(state_->bus->link.mutex());
  detail::Handle& handle = *state_->opened->requests.handle;
  return !handle.is_closed() && detail::has_room(*state_->bus, handle);
}

std::size_t Service::depth() {
  std::shared_ptr<detail::Caller> caller;
  {
    const detail::CallLock lock(state_->bus->link);
    caller = state_->caller();
  }
  return detail::depth_of(caller->requests);
}

void Service::close() {
  const detail::Lock lock(state_->bus->link.mutex());
  state_->close();
}

Value Service::call(const Value& request, const CallOptions& options) {
  AnswerStream stream(*this, request, options);
  Call::Answer answer = stream.next_answer();
  if (answer.is_last) return std::move(answer.value).value_or(Value());
  throw base::error(ErrorCode::remote_error, "service {} answers with a stream, which only stream() takes",
                    base::quote(state_->name));
}

AnswerStream Service::stream(const Value& request, const CallOptions& options) {
  return {*this, request, options};
}

AnswerStream::AnswerStream(Service service, Value request, const CallOptions& options)
    : service_(std::move(service)),
      request_(std::move(request)),
      options_(options),
      waiting_since_(detail::Clock::now()) {
  attempt();
}

// A private value is copied anew, since the lost worker may have written to the last copy.
void AnswerStream::attempt() {
  const detail::Countdown countdown(options_.timeout,
                                    *waiting_since_);  // NOLINT(bugprone-unchecked-optional-access)
  call_ = service_.prepare(countdown.left());
  call_->send(request_, {countdown.left(), options_.copy, options_.stream});
  if (options_.retries == 0) request_ = {};
}

Call::Answer AnswerStream::next_answer() try {
  if (!waiting_since_) waiting_since_ = detail::Clock::now();
  const detail::Countdown countdown(options_.timeout, *waiting_since_);
  while (true) {
    try {
      std::optional<Call::Answer> answer = call_.value().next(countdown.left());
      if (!answer)
        throw base::error(ErrorCode::timeout, "service {} gave no answer in time",
                          base::quote(service_.state_->name));
      waiting_since_.reset();
      options_.retries = 0;
      request_ = {};
      if (answer->is_last) call_.reset();
      return *std::move(answer);
    } catch (const Error& failure) {
      if (failure.code() != ErrorCode::worker_lost || options_.retries == 0) throw;
    }
    --options_.retries;
    attempt();
  }
} catch (const Error&) {
  call_.reset();
  throw;
}

std::optional<Value> AnswerStream::next() { return call_ ? next_answer().value : std::nullopt; }

}  // namespace tensorbus
