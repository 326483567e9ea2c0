#include "client/src/session/inbox.h"

#include "base/errors.h"
#include "client/src/session/incoming_values.h"
#include "proto/bundle.h"
#include "proto/failure.h"

namespace tensorbus::detail {
namespace {

using proto::CallKey;
using proto::Envelope;

// Zeros for what has no envelope, which is no call's answer.
Envelope envelope_in(std::string_view metadata) { return Envelope::of(metadata).value_or(Envelope()); }

Inbox::Answer answer_in(IncomingValues& incoming) REQUIRES(connection_lock) {
  Value value = std::move(incoming.decode().front());
  return {envelope_in(incoming.metadata(0)).kind, std::string(Envelope::text_of(incoming.metadata(0))),
          std::move(value)};
}

}  // namespace

CallKey Inbox::begin_call() {
  const CallKey call{handle_->serial, ++last_number_};
  calls_.try_emplace(calls_.end(), call);
  return call;
}

void Inbox::end_call(CallKey call) {
  auto ended = calls_.extract(call);
  if (ended.empty()) return;
  wake(ended.mapped());
  for (wire::Bundle& bundle : ended.mapped().arrived) drop(bundle);
  link_.calls().kept_values -= ended.mapped().arrived.size();
  if (calls_.empty()) leave_board();
}

Inbox::OpenCall& Inbox::at(CallKey call) {
  const auto found = calls_.find(call);
  if (found == calls_.end()) throw base::error(ErrorCode::closed, "the call has ended");
  return found->second;
}

std::optional<Inbox::Answer> Inbox::await(CallKey call, Wait& wait) {
  const Link::Condition has_news = [&] {
    return !calls_.contains(call) || calls_.find(call)->second.has_news();
  };
  for (bool is_last_look = false;; is_last_look = wait.is_over()) {
    if (is_last_look) link_.read_events();
    if (has_news()) return take_arrived(at(call));
    link_.throw_if_lost();
    if (handle_->is_closed()) throw base::error(ErrorCode::closed, "the handle was closed during the wait");
    if (is_last_look) return std::nullopt;
    if (ParkedCall* parked = ParkedCall::of_this_thread()) {
      park(at(call), *parked);
      return std::nullopt;
    }
    if (std::optional<Answer> answer; await_at_board(call, wait, answer)) {
      if (answer) return answer;
    } else if (!has_news() && !handle_->is_closed()) {
      fetch();
      link_.wait_until(wait, [&] { return has_news() || !is_fetching_; });
    }
  }
}

void Inbox::park(OpenCall& call, const ParkedCall& parked) {
  if (!std::exchange(call.wake, parked.wake)) ++parked_calls_;
  calls_.size() == 1 ? fetch() : fetch_soon();
}

Inbox::Answer Inbox::take_arrived(OpenCall& call) {
  if (call.arrived.empty()) throw Error(*call.failure);  // NOLINT(bugprone-unchecked-optional-access)
  if (ParkedCall* parked = ParkedCall::of_this_thread()) parked->has_resumed = true;
  wire::Reply reply;
  wire::Bundle& bundle = *reply.add_bundles();
  bundle.Swap(&call.arrived.front());
  call.arrived.pop_front();
  --link_.calls().kept_values;
  if (!envelope_in(bundle.metadata()).ends_call())
    call.backlog.remove({proto::read_storages(bundle.storages()), bundle.nodes().size()});
  IncomingValues incoming(memory_);
  incoming.fetch([&] { return std::move(reply); });
  return answer_in(incoming);
}

bool Inbox::await_at_board(CallKey call, Wait& wait, std::optional<Answer>& answer) {
  BoardUser* const board = board_users_.of(*handle_);
  if (board == nullptr || is_fetching_ || calls_.size() > 1 || wait_at_board_ != nullptr) return false;
  IncomingValues incoming(memory_);
  const auto take = [&](const proto::LaneEntry& copy,
                        const std::function<bool()>& take_slot) REQUIRES(connection_lock) {
    // Once a Receive is out, an earlier part of this answer may be on its way.
    const CallKey answered = envelope_in(copy.metadata).call;
    return !wait_at_board_->is_called_off && (answered == call || !calls_.contains(answered)) &&
           incoming.take(copy, take_slot);
  };
  Wait own = wait;
  wait_at_board_ = &own;
  bool has_waited = false;
  try {
    has_waited = board->receive(*handle_, 1, own, std::cref(take));
  } catch (const Error&) {
    wait_at_board_ = nullptr;
    throw;
  }
  wait_at_board_ = nullptr;
  wait.deadline = own.deadline;
  if (incoming.count() > 0 && envelope_in(incoming.metadata(0)).call == call) answer = answer_in(incoming);
  return has_waited;
}

void Inbox::leave_board() {
  if (wait_at_board_ == nullptr) return;
  wait_at_board_->is_called_off = true;
  handle_->board_user->wake_waits();
}

void Inbox::fetch() {
  constexpr std::size_t most_in_a_reply = 1024;
  if (handle_->is_closed() || std::exchange(is_fetching_, true)) return;
  leave_board();
  wire::Request request;
  request.mutable_receive()->set_handle(handle_->id);
  request.mutable_receive()->set_most(most_in_a_reply);
  request.mutable_receive()->set_wait(true);
  if (BoardUser* board = parked_calls_ == 0 ? board_users_.of(*handle_) : nullptr)
    board->note_socket_receive(*handle_, *request.mutable_receive());
  link_.call_unattended(request, [self = shared_from_this()](wire::Reply& reply)
                                     REQUIRES(connection_lock) { self->on_fetched(reply); });
}

void Inbox::fetch_soon() {
  if (is_fetching_ || std::exchange(fetches_soon_, true)) return;
  link_.leave_to_a_loop([self = shared_from_this()]() REQUIRES(connection_lock) {
    self->fetches_soon_ = false;
    if (self->parked_calls_ > 0) self->fetch();
  });
}

void Inbox::on_fetched(wire::Reply& reply) {
  is_fetching_ = false;
  for (wire::Bundle& bundle : *reply.mutable_bundles()) sort_in(bundle);
  if (reply.has_failure()) {
    for (auto& [key, call] : calls_) {
      if (!call.failure) call.failure = proto::read_failure(reply.failure());
      wake(call);
    }
  }
  if (parked_calls_ > 0) fetch_soon();
}

void Inbox::sort_in(wire::Bundle& bundle) {
  const Envelope envelope = envelope_in(bundle.metadata());
  const auto found = calls_.find(envelope.call);
  if (found == calls_.end() || found->second.failure) return drop(bundle);
  OpenCall& call = found->second;
  wake(call);
  if (!envelope.ends_call()) {
    const std::vector<proto::StorageSpec> specs = proto::read_storages(bundle.storages());
    const proto::Backlog::Part part{specs, bundle.nodes().size()};
    if (call.backlog.refuses(part, handle_->capacity)) {
      call.failure = Error(ErrorCode::remote_error, proto::describe_overrun(handle_->capacity));
      on_overrun(envelope.call);
      return drop(bundle);
    }
    call.backlog.add(part);
  }
  call.arrived.emplace_back().Swap(&bundle);
  ++link_.calls().kept_values;
}

void Inbox::drop(wire::Bundle& bundle) {
  wire::Reply reply;
  reply.add_bundles()->Swap(&bundle);
  memory_.decline(reply, 0);
}

void Inbox::wake(OpenCall& call) {
  if (!call.wake) return;
  --parked_calls_;
  std::exchange(call.wake, nullptr)();
}

}  // namespace tensorbus::detail
