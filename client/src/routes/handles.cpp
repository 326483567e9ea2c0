#include "client/src/routes/handles.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "proto/failure.h"

namespace tensorbus::detail {
namespace {

bool is_inherited(const Handle& handle) {
  using wire::Open;
  constexpr std::array roles{Open::CHANNEL, Open::OWNER, Open::PUBLISHER, Open::WORKER};
  return handle.state == Handle::State::open && std::ranges::find(roles, handle.role) != roles.end();
}

}  // namespace

SharedHandle Handles::begin_open(wire::Open& request, const void* opener) {
  request.set_handle(++last_id_);
  // It is listed from now on, because its credit comes before the reply.
  return handles_[last_id_] =
             std::make_shared<Handle>(Handle{last_id_, request.role(), request.name(), opener});
}

void Handles::finish_open(Handle& handle, const wire::Reply& reply) {
  handle.capacity = reply.number();
  handle.serial = reply.serial();
  handle.is_owner = handle.role == wire::Open::OWNER;
  handle.state = handle.is_closed() ? Handle::State::closing : Handle::State::open;
  end_call(handle.id);
}

void Handles::fail_open(Handle& handle) {
  handle.state = Handle::State::closed;
  handles_.erase(handle.id);
}

void Handles::begin_call(proto::HandleId id) { ++handles_.at(id)->calls_in_flight; }

void Handles::end_call(proto::HandleId id) {
  Handle& handle = *handles_.at(id);
  if (--handle.calls_in_flight > 0 || handle.state != Handle::State::closing) return;
  handle.state = Handle::State::closed;
  handle.board_user.reset();
  if (handle.last_words) handle.last_words(handle);
  wire::Request request;
  if (handle.is_owner && handle.ending == Handle::Ending::clean) {
    request.set_finish(id);
    broker_.notify(request);
  }
  handles_.erase(id);
  request.set_close(id);
  broker_.notify(request);
}

void Handles::close(proto::HandleId id, Handle::Ending ending) {
  Handle* const handle = find(id);
  if (handle == nullptr || handle->is_closed()) return;
  handle->ending = ending;
  handle->state = handle->is_at_broker() ? Handle::State::closing : Handle::State::closed_while_opening;
  if (handle->readable) {
    handle->readable->raise();
    --watched_;
  }
  begin_call(id);
  end_call(id);
}

bool Handles::close_all_of(const void* opener) {
  bool had_owners = false;
  for (auto next = handles_.begin(); next != handles_.end();) {
    const Handle& handle = *next++->second;
    if (handle.opener != opener) continue;
    had_owners = had_owners || handle.is_owner;
    close(handle.id);
  }
  return had_owners;
}

void Handles::watch(Handle& handle) {
  handle.readable.emplace();
  ++watched_;
  // Only a receive reports this.
  if (handle.late_refusal) handle.readable->raise();
  wire::Request request;
  request.set_watch(handle.id);
  broker_.notify(request);
}

void Handles::on_credit(const wire::Credit& credit) {
  if (Handle* sender = find(credit.handle())) sender->limit = credit.limit();
}

void Handles::on_readable(proto::HandleId id) {
  if (Handle* receiver = find(id); receiver != nullptr && receiver->readable) receiver->readable->raise();
}

void Handles::on_refusal(const wire::Refusal& refusal) {
  const Error reason = proto::read_failure(refusal.failure());
  if (Handle* sender = find(refusal.handle()))
    sender->late_refusal = base::error(reason.code(), "an earlier send was refused: {}", reason.what());
}

void Handles::wake_watchers() {
  for (const auto& [id, handle] : handles_) on_readable(id);
}

std::vector<proto::HandleId> Handles::inherited() const {
  std::vector<proto::HandleId> ids;
  for (const auto& [id, handle] : handles_) {
    if (is_inherited(*handle)) ids.push_back(id);
  }
  return ids;
}

void Handles::after_fork_in_child() {
  std::vector<SharedHandle> watched;
  watched_ = 0;
  std::erase_if(handles_, [&](const auto& entry) {
    Handle& handle = *entry.second;
    if (!is_inherited(handle)) handle.state = Handle::State::closed;
    handle.calls_in_flight = handle.sent = handle.limit = 0;
    handle.waits_for_room = handle.gave_up_credit_at = 0;
    handle.is_owner = handle.must_use_credit = false;
    handle.late_refusal.reset();
    handle.board_user.reset();
    if (handle.readable) watched.push_back(entry.second);
    if (handle.readable && !handle.is_closed()) ++watched_;
    return handle.is_closed();
  });
  // A raised flag makes its watcher try a receive. That starts the housekeeper, which keeps the flag up to
  // date.
  std::optional<Error> failure;
  for (const SharedHandle& handle : watched) {
    try {
      handle->readable->after_fork_in_child();
      handle->readable->raise();
    } catch (const Error& reason) {
      failure = reason;
    }
  }
  if (failure) throw Error(*failure);
}

Handle* Handles::find(proto::HandleId id) const {
  const auto found = handles_.find(id);
  return found == handles_.end() ? nullptr : found->second.get();
}

}  // namespace tensorbus::detail
