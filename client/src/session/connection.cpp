#include "client/src/session/connection.h"

#include "base/errors.h"
#include "client/src/session/greeting.h"
#include "proto/bundle.h"
#include "proto/failure.h"

namespace tensorbus::detail {

bool Connection::greet() {
  wire::Request request = hello_request();
  Wait wait(no_wait, [] { return false; });
  const Lock lock(mutex_);
  label_ = request.hello().process().label();
  wire::Welcome welcome;
  try {
    welcome = link_.greet(request, wait).welcome();
  } catch (const Error&) {
    if (link_.is_lost() && !link_.transport().has_received()) return false;
    throw;
  }
  if (!proto::has_required_features(welcome.features())) {
    throw base::error(ErrorCode::unavailable,
                      "this broker is older than release 0.2. Upgrade tensorbusd, and start it anew.");
  }
  broker_id_ = welcome.broker_id();
  board_users_.set_after_values(welcome.lanes_after());
  is_greeted_ = true;
  return true;
}

void Connection::on_call() try {
  if (!link_.is_lost()) housekeeper_.note_call();
} catch (const Error& failure) {
  link_.lose(failure);
}

void Connection::on_event(const wire::Event& event, base::Fd descriptor) {
  using wire::Event;
  switch (event.body_case()) {
    case Event::kCredit:
      return handles_.on_credit(event.credit());
    case Event::kReadable:
      return handles_.on_readable(event.readable());
    case Event::kRefusal:
      return handles_.on_refusal(event.refusal());
    case Event::kSeat:
      if (BoardUser* user = board_users_.find(event.seat().serial())) user->on_seat(event.seat(), descriptor);
      return;
    case Event::kLane:
      if (BoardUser* user = board_users_.find(event.lane().serial())) user->on_lane(event.lane(), descriptor);
      return;
    case Event::kBoardGone:
      if (BoardUser* user = board_users_.find(event.board_gone().serial()))
        user->on_board_gone(event.board_gone().board());
      return;
    case Event::kCancelled:
      return requests_.on_cancelled({event.cancelled().inbox(), event.cancelled().call()});
    case Event::kCallerGone:
      return requests_.on_caller_gone(event.caller_gone());
    case Event::kFreed:
      return on_freed(event.freed());
    case Event::kSegment:
      if (!memory_.segments.receive(event.segment(), std::move(descriptor))) {
        wire::Request request;
        request.set_forget_segment(event.segment().id());
        link_.notify(request);
      }
      return;
    case Event::kSegmentGone:
      return memory_.segments.remove(event.segment_gone());
    case Event::kOwnerGone:
      return memory_.segments.on_owner_gone(event.owner_gone());
    case Event::kPunched:
      return memory_.segments.on_punched(event.punched());
    case Event::kReturned:
      if (!memory_.end_loan(proto::read_id(event.returned())))
        throw proto::ProtocolError("what was returned was never lent");
      return;
    case Event::kTrimForMs:
      trimmer_.hurry(std::chrono::milliseconds(event.trim_for_ms()));
      return housekeeper_.wake();
    case Event::kFarewell:
      return link_.lose(proto::read_failure(event.farewell()));
    case Event::kReply:
    case Event::BODY_NOT_SET:
      return;
  }
}

void Connection::on_freed(const wire::Freed& freed) {
  if (freed.offset_size() != freed.segment_size() || freed.bytes_size() != freed.segment_size())
    throw proto::ProtocolError("the lists of freed storages differ in length");
  for (int at = 0; at < freed.segment_size(); ++at)
    memory_.free_block({freed.segment(at), freed.offset(at), freed.bytes(at)});
  housekeeper_.note_chore();
}

void Connection::set_label(std::string_view label) {
  label_ = label.substr(0, proto::max_label_bytes);
  wire::Request request;
  describe_process(*request.mutable_rename(), label_);
  link_.notify(request);
}

void Connection::on_lost() {
  handles_.wake_watchers();
  board_users_.wake_waits();
  housekeeper_.wake();
}

void Connection::before_fork() noexcept {
  mutex_.lock();
  // The broker may have ended the connection, and would then give the child no holds.
  if (is_greeted_) link_.read_events();
  if (is_greeted_ && !link_.is_lost()) ask_for_childs_holds();
  housekeeper_.before_fork();
}

// The parent could drop a tensor right after the fork, and the broker would reuse bytes that the child still
// reads. So the parent asks for the child's holds on its own stream, ahead of any such release, and needs no
// reply. This also registers the storages that were never sent, which the parent could otherwise reuse by
// itself.
void Connection::ask_for_childs_holds() {
  housekeeper_.apply_drops();
  wire::Request request;
  memory_.storages.send_inherited([&](std::string& table) REQUIRES(connection_lock) {
    request.mutable_inherit()->swap(table);
    link_.queue(request);
  });
  wire::Fork& fork = *request.mutable_fork();
  for (const proto::HandleId handle : handles_.inherited()) fork.add_handles(handle);
  link_.before_fork(request);
}

void Connection::after_fork_in_parent() noexcept {
  housekeeper_.after_fork_in_parent();
  link_.after_fork_in_parent();
  mutex_.unlock();
}

void Connection::after_fork_in_child() noexcept {
  // Every part must let go of what is the parent's, even if an earlier one has failed.
  std::optional<Error> failure;
  const auto resume = [&](auto& part) UNCHECKED_LOCKING {
    try {
      part.after_fork_in_child();
    } catch (const Error& reason) {
      failure = reason;
    }
  };
  resume(link_);
  resume(housekeeper_);
  resume(memory_);
  resume(board_users_);
  resume(requests_);
  resume(handles_);
  if (failure) {
    link_.lose(base::error(ErrorCode::broker_lost, "this forked process has no connection to the broker: {}",
                           failure->what()));
  }
  set_label(std::string(label_));
  mutex_.unlock();
}

}  // namespace tensorbus::detail
