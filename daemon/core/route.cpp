#include "daemon/core/route.h"

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::core {
namespace {

std::vector<proto::StorageSpec> specs_of(const Bundle& bundle) {
  std::vector<proto::StorageSpec> specs;
  specs.reserve(bundle.holds.size());
  for (const Hold& storage : bundle.holds) specs.push_back(storage->spec());
  return specs;
}

}  // namespace

std::string describe_route(RouteKind kind, std::string_view name) {
  return fmt::format("{} {}", kind == RouteKind::inbox ? "answers of service" : to_string(kind),
                     base::quote(name));
}

Error Route::ended() const {
  if (state == ChannelState::owner_gone)
    return base::error(ErrorCode::closed, "the owner of {} has gone, and had not finished it", describe());
  return base::error(ErrorCode::closed, "{} {}", describe(),
                     state == ChannelState::deleted ? "was deleted" : "is finished");
}

Error Route::drained() const {
  return {state == ChannelState::owner_gone ? ErrorCode::owner_gone : ErrorCode::closed, ended().what()};
}

Error Route::loss() const {
  if (had_damaged_board) {
    return base::error(ErrorCode::unavailable,
                       "some process has overwritten the shared memory of {}, so its values may have been "
                       "lost or repeated",
                       describe());
  }
  return base::error(ErrorCode::broker_lost,
                     "release 0.2 of the broker crashed, and lost what was queued in {}", describe());
}

void Route::note_taken(PeerId worker, std::string_view metadata) {
  if (const auto request = proto::Envelope::of(metadata)) taken.add(request->call, {worker});
}

bool Route::note_answer(PeerId worker, const proto::Envelope& answer) {
  const TakenRequests::Taken* const request = taken.find(answer.call, worker);
  if (request == nullptr) return false;
  if (!answer.ends_call()) return true;
  if (!request->is_cancelled) tally.count(answer);
  taken.end(answer.call);
  return true;
}

bool Route::admit_from_board(PeerId sender, std::string_view metadata) {
  if (kind == RouteKind::channel) return true;
  const std::optional<proto::Envelope> envelope = proto::Envelope::of(metadata);
  if (!envelope) return false;
  if (kind == RouteKind::inbox)
    return envelope->call.inbox == serial && envelope->ends_call() && service &&
           service->note_answer(sender, *envelope);
  const auto caller = callers.find(envelope->call.inbox);
  return envelope->kind == proto::Envelope::Kind::request && caller != callers.end() &&
         caller->second == sender;
}

bool Route::refuses(const Bundle& part, std::uint64_t bound) const {
  return backlog.refuses({specs_of(part), part.encoded_bytes()}, bound);
}

void Route::on_enter(const Bundle& bundle) {
  if (kind == RouteKind::inbox) backlog.add({specs_of(bundle), bundle.encoded_bytes()});
  if (kind == RouteKind::service) ++queued_by_inbox[bundle.call().inbox];
}

void Route::on_leave(const Bundle& bundle) {
  if (kind == RouteKind::inbox) backlog.remove({specs_of(bundle), bundle.encoded_bytes()});
  if (kind == RouteKind::service && --queued_by_inbox.at(bundle.call().inbox) == 0)
    queued_by_inbox.erase(bundle.call().inbox);
}

void Route::on_delivery(const Queue::Receiver& receiver, Queue::Entry value) {
  const auto& [peer, receive] = receiver.call;
  if (kind == RouteKind::service) note_taken(peer, value.bundle->metadata);
  if (receiver.most_attempts > 0)
    leases.add({{peer, receiver.handle}, receive}, {std::move(value), receiver.most_attempts});
}

RouteRole Handle::role() const {
  if (route->kind == RouteKind::topic) return queue != nullptr ? RouteRole::subscriber : RouteRole::publisher;
  if (route->kind == RouteKind::service) return inbox != 0 ? RouteRole::caller : RouteRole::worker;
  return route->owner == key ? RouteRole::owner : RouteRole::member;
}

bool Handle::may_receive() const {
  return queue != nullptr && inbox == 0 && (route->kind != RouteKind::inbox || route->owner == key);
}

std::uint64_t Handle::window() const {
  if (route->state != ChannelState::open || (answers && answers->is_spent())) return 0;
  std::uint64_t room = route->kind == RouteKind::topic ? proto::max_publish_window : proto::max_send_window;
  for (const Queue& target : route->queues) room = std::min(room, target.room(queued));
  // Each caller has a place in a full service's queue, so the queue itself is the line that callers wait in.
  const bool takes_its_place = room == 0 && inbox != 0 && !route->queued_by_inbox.contains(inbox);
  return takes_its_place && brake() == nullptr ? 1 : room;
}

const ClientLimit* Handle::brake() const {
  if (answers && answers->is_spent()) return answers.get();
  for (const Queue& target : route->queues) {
    if (const ClientLimit* spent = target.brake(queued)) return spent;
  }
  return nullptr;
}

void Handle::save(Recorder& recorder) const {
  // Opening the handle again gives its `charge`, its two limits and its `own_queue`.
  const auto& [its_key, its_route, its_queue, its_charge, its_queued, its_inbox, its_answers, its_sent,
               its_limit, its_highest_limit, is_watched, it_has_received, its_own_queue] = *this;
  recorder.add(records::Handle{its_key.first, its_key.second, its_route->number,
                               its_queue != nullptr ? its_queue->number() : 0, its_sent, its_limit,
                               its_highest_limit, is_watched, its_inbox, it_has_received});
}

}  // namespace tensorbus::core
