#include "client/src/link/calls.h"

#include <algorithm>
#include <utility>

#include "proto/protocol_error.h"

namespace tensorbus::detail {

void Calls::start(wire::Request& request, std::function<void()> wake) {
  request.set_id(++last_id_);
  calls_[last_id_].wake = std::move(wake);
}

void Calls::start_unattended(wire::Request& request, ReplyHandler on_reply) {
  start(request);
  calls_.at(last_id_) = {.is_abandoned = true, .on_reply = std::move(on_reply)};
}

std::optional<proto::HandleId> Calls::answer(wire::Reply& reply) {
  const auto found = calls_.find(reply.id());
  if (found == calls_.end() || found->second.reply) throw proto::ProtocolError("a reply answers no call");
  if (!found->second.is_abandoned) {
    found->second.reply = std::move(reply);
    if (found->second.wake) found->second.wake();
    return std::nullopt;
  }
  const Call call = std::move(calls_.extract(found).mapped());
  if (call.source != 0) abandoned_sources_.erase(abandoned_sources_.find(call.source));
  if (call.on_reply) {
    call.on_reply(reply);
    return std::nullopt;
  }
  // The broker puts some calls off until it has read all clients. It may have met the first cancellation
  // meanwhile, and then have granted the call the right to make a name. Nobody would ever make that name.
  cancel(reply.id());
  return call.source;
}

std::optional<wire::Reply> Calls::finish(proto::RequestId id) {
  return std::move(calls_.extract(id).mapped().reply);
}

void Calls::abandon(proto::RequestId id, proto::HandleId source, ReplyHandler on_reply) {
  calls_.at(id) = {.is_abandoned = true, .source = source, .on_reply = std::move(on_reply)};
  if (source != 0) abandoned_sources_.insert(source);
  cancel(id);
}

void Calls::begin_wait(proto::RequestId id, Wait& wait) {
  wait.cancelled = false;
  calls_.at(id).wait = &wait;
}

// A value may be on its way when the wait ends. So the caller does not just leave: it cancels, and the broker
// sends one reply, with the value or without.
void Calls::end_wait(proto::RequestId id) {
  Call& call = calls_.at(id);
  Wait* const wait = std::exchange(call.wait, nullptr);
  if (wait == nullptr || call.reply) return;
  wait->cancelled = true;
  cancel(id);
}

// Thread A waits in recv() on a handle that thread B closes. B then sends on another handle of that channel.
// B cancels A's wait here, ahead of its own send, or the broker would give B's value to the closed handle.
void Calls::end_closed_waits() {
  for (const auto& [id, call] : calls_) {
    if (call.wait != nullptr && call.wait->is_closed()) end_wait(id);
  }
}

void Calls::cancel(proto::RequestId id) {
  wire::Request request;
  request.set_cancel(id);
  broker_.notify(request);
}

bool Calls::brought_values(proto::RequestId id) const {
  const std::optional<wire::Reply>& reply = calls_.at(id).reply;
  return reply && !reply->bundles().empty();
}

bool Calls::has_values_to_take_up() const {
  return kept_values > 0 ||
         std::ranges::any_of(calls_, [this](const auto& entry) { return brought_values(entry.first); });
}

void Calls::forget_abandoned() {
  std::erase_if(calls_, [](const auto& entry) { return entry.second.is_abandoned; });
  abandoned_sources_.clear();
}

void Calls::after_fork_in_child() {
  calls_.clear();
  abandoned_sources_.clear();
  kept_values = 0;
}

}  // namespace tensorbus::detail
