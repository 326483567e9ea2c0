#include "daemon/core/services.h"

#include <fmt/format.h>

#include "proto/protocol_error.h"
#include "proto/tables.h"

namespace tensorbus::core {
namespace {

using proto::CallKey;
using proto::Envelope;

template <typename Requests>
std::vector<CallKey> calls_in(Requests&& requests) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  auto calls = std::views::keys(requests);
  return {calls.begin(), calls.end()};
}

}  // namespace

void Services::answer(const Handle& worker, const SharedBundle& bundle) {
  Route& service = *worker.route;
  const std::optional<Envelope> envelope = Envelope::of(bundle->metadata);
  if (!envelope || envelope->kind == Envelope::Kind::request)
    throw proto::ProtocolError("a worker sends what is no answer");
  const TakenRequests::Taken* const request = service.taken.find(envelope->call, worker.key.first);
  Route* const inbox =
      request != nullptr && !request->is_cancelled ? inbox_of(service, envelope->call) : nullptr;
  service.note_answer(worker.key.first, *envelope);
  if (inbox == nullptr) return;
  boards_.pull(inbox->queue());
  if (envelope->ends_call() || !inbox->refuses(*bundle, most_backlog_bytes_)) {
    inbox->queue().push(bundle, worker.queued);
    // Only credit can hold back a caller that takes no answers.
    if (inbox->queue().payer(nullptr)->is_spent()) boards_.recall(service.queue());
  } else if (service.taken.cancel(envelope->call)) {
    fail(service, envelope->call, Envelope::Kind::remote_error, proto::describe_overrun(most_backlog_bytes_));
  }
}

void Services::withdraw(const Handle& caller, std::uint64_t first, std::uint64_t last) {
  Route& service = *caller.route;
  const CallKey first_call{caller.inbox, first};
  const CallKey last_call{caller.inbox, last};
  const auto is_withdrawn = [&](const Bundle& bundle) {
    return bundle.call() >= first_call && bundle.call() <= last_call;
  };
  if (boards_.has_seat(caller.key.first, service.queue())) boards_.recall(service.queue());
  recall_inbox(service, first_call);
  if (service.queued_by_inbox.contains(caller.inbox))
    service.tally.cancelled += service.queue().erase_if(is_withdrawn);
  for (const CallKey call : calls_in(service.taken.between(first_call, last_call)))
    service.tally.cancelled += service.taken.cancel(call) ? 1U : 0U;
  if (Route* inbox = inbox_of(service, first_call)) inbox->queue().erase_if(is_withdrawn);
}

std::vector<SharedBundle> Services::take_back(const Handle& worker, std::span<const SharedBundle> requests) {
  TakenRequests& taken = worker.route->taken;
  std::vector<SharedBundle> wanted;
  for (const SharedBundle& request : requests) {
    const TakenRequests::Taken* const known = taken.find(request->call(), worker.key.first);
    if (known == nullptr) continue;
    if (!known->is_cancelled) wanted.push_back(request);
    taken.end(request->call());
  }
  return wanted;
}

void Services::lose_worker(Route& service, PeerId worker) {
  const auto is_its = [worker](const auto& entry) { return entry.second.worker == worker; };
  for (const CallKey call : calls_in(service.taken.all() | std::views::filter(is_its))) {
    recall_inbox(service, call);
    const TakenRequests::Taken* const request = service.taken.find(call, worker);
    if (request == nullptr) continue;
    if (!request->is_cancelled) {
      fail(service, call, Envelope::Kind::worker_lost,
           fmt::format("{} had the request, and has gone", peers_.at(worker).description));
    }
    service.taken.end(call);
  }
}

void Services::refuse_value(const Handle& sender, std::string_view metadata, const std::string& why) {
  Route& service = *sender.route;
  const Envelope envelope = Envelope::of(metadata).value_or(Envelope());
  const bool is_its_request = sender.inbox != 0 && envelope.call.inbox == sender.inbox;
  const bool is_its_answer = service.taken.find(envelope.call, sender.key.first) != nullptr;
  if (is_its_request || (is_its_answer && service.taken.cancel(envelope.call)))
    fail(service, envelope.call, Envelope::Kind::remote_error, why);
  if (is_its_answer && envelope.ends_call()) service.taken.end(envelope.call);
}

void Services::refuse(Route& service, CallKey call) {
  fail(service, call, Envelope::Kind::remote_error, "it was deleted");
}

void Services::refuse_all(Route& service) {
  boards_.recall(service.queue());
  for (const CallKey call : calls_in(service.taken.all())) {
    recall_inbox(service, call);
    if (service.taken.cancel(call)) refuse(service, call);
  }
  for (const Queue::Entry& request : service.queue().values()) refuse(service, request.bundle->call());
}

Route* Services::inbox_of(const Route& service, CallKey call) const {
  const std::shared_ptr<Route> inbox = routes_.unlisted(call.inbox);
  return inbox && inbox->service.get() == &service && inbox->state == ChannelState::open ? inbox.get()
                                                                                         : nullptr;
}

void Services::recall_inbox(const Route& service, CallKey call) {
  if (Route* inbox = inbox_of(service, call)) boards_.recall(inbox->queue());
}

void Services::fail(Route& service, CallKey call, Envelope::Kind kind, const std::string& why) {
  const Envelope failure{call, kind};
  service.tally.count(failure);
  Route* const inbox = inbox_of(service, call);
  if (inbox == nullptr) return;
  boards_.pull(inbox->queue());
  Queue& answers = inbox->queue();
  answers.push(
      std::make_shared<Bundle>(Bundle{{}, "", std::string(proto::tree_of_none), failure.with_text(why)}),
      answers.payer(nullptr));
}

}  // namespace tensorbus::core
