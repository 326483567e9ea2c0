#include "client/src/session/open_requests.h"

#include "proto/tables.h"

namespace tensorbus::detail {

void OpenRequests::add(const Handle& worker, const proto::Envelope& request) {
  open_[request.call] = {worker.id, Clock::time_point(request.time),
                         early_cancellations_.erase(request.call) > 0};
}

bool OpenRequests::is_wanted(proto::CallKey call) const {
  const auto found = open_.find(call);
  return found != open_.end() && !found->second.is_cancelled;
}

std::string OpenRequests::seal(proto::CallKey call, Kind kind, std::string_view text) {
  constexpr std::size_t longest_text = 64 << 10;
  const proto::Envelope envelope{call, kind, Clock::now() - open_.at(call).made};
  if (envelope.ends_call()) open_.erase(call);
  return envelope.with_text(text.substr(0, longest_text));
}

// Parts go by the socket, so that the broker can bound them.
void OpenRequests::answer(Handle& worker, proto::CallKey call, Kind kind, wire::Bundle& bundle,
                          std::span<const SharedStorage> storages) {
  const CallInFlight stays_open(handles_, worker.id);
  bundle.set_metadata(seal(call, kind, {}));
  if (const SharedHandle answerer = answerer_for(call.inbox, worker.name)) {
    if (kind != Kind::part && send_by_lane(*answerer, bundle, storages)) return;
    if (answerer->board_user) answerer->board_user->note_socket_send();
  }
  wire::Request request;
  request.mutable_send()->set_handle(worker.id);
  request.mutable_send()->mutable_bundle()->Swap(&bundle);
  memory_.note_sent(storages);
  link_.send(request, Wait(forever, [] { return false; }));
}

bool OpenRequests::send_by_lane(Handle& answerer, const wire::Bundle& bundle,
                                std::span<const SharedStorage> storages) try {
  const CallInFlight stays_open(handles_, answerer.id);
  Wait wait(no_wait, [] { return false; });
  return board_users_.of(answerer)->send(answerer, bundle, storages, wait);
} catch (const Error& failure) {
  if (failure.code() != ErrorCode::closed) throw;
  return false;
}

void OpenRequests::end(proto::CallKey call, Kind kind, std::string_view text) {
  const auto found = open_.find(call);
  if (found == open_.end()) return;
  wire::Request request;
  request.mutable_send()->set_handle(found->second.worker);
  request.mutable_send()->mutable_bundle()->set_nodes(std::string(proto::tree_of_none));
  request.mutable_send()->mutable_bundle()->set_metadata(seal(call, kind, text));
  link_.notify(request);
}

void OpenRequests::end_all_of(const Handle& worker, Kind kind, std::string_view text) {
  for (auto next = open_.begin(); next != open_.end();) {
    if (const auto& [call, request] = *next++; request.worker == worker.id) end(call, kind, text);
  }
}

SharedHandle OpenRequests::answerer_for(std::uint64_t inbox, const std::string& service) {
  if (!board_users_.has_lanes()) return nullptr;
  const auto [entry, is_new] = answerers_.try_emplace(inbox);
  if (!is_new) return entry->second->state == Handle::State::open ? entry->second : nullptr;
  wire::Request request;
  request.mutable_open()->set_role(wire::Open::ANSWERER);
  request.mutable_open()->set_name(service);
  request.mutable_open()->set_inbox(inbox);
  entry->second = handles_.begin_open(*request.mutable_open(), nullptr);
  link_.call_unattended(
      request, [this, inbox, handle = entry->second](const wire::Reply& reply) REQUIRES(connection_lock) {
        if (!reply.has_failure()) return handles_.finish_open(*handle, reply);
        handles_.fail_open(*handle);
        answerers_.erase(inbox);
      });
  return nullptr;
}

void OpenRequests::on_cancelled(proto::CallKey call) {
  constexpr std::size_t most_kept = 4096;
  if (const auto found = open_.find(call); found != open_.end()) {
    found->second.is_cancelled = true;
    return;
  }
  early_cancellations_.insert(their_order_.emplace_back(call));
  if (their_order_.size() <= most_kept) return;
  early_cancellations_.erase(their_order_.front());
  their_order_.pop_front();
}

void OpenRequests::on_caller_gone(std::uint64_t inbox) {
  if (const auto gone = answerers_.extract(inbox); !gone.empty()) handles_.close(gone.mapped()->id);
}

void OpenRequests::after_fork_in_child() {
  open_.clear();
  answerers_.clear();
}

}  // namespace tensorbus::detail
