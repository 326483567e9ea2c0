#include "client/src/cuda/finisher.h"
#include "client/src/cuda/pins.h"
#include "client/src/session/connection.h"
#include "proto/bundle.h"
#include "proto/failure.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

using proto::ProtocolError;
using wire::Event;

void Connection::handle(Event& event, base::Fd descriptor) {
  switch (event.body_case()) {
    case Event::kReply:
      return handle_reply(*event.mutable_reply());
    case Event::kCredit:
      if (Endpoint* sender = find_endpoint(event.credit().handle())) sender->limit = event.credit().limit();
      return;
    case Event::kFreed:
      return handle_freed(event.freed());
    case Event::kSegment:
      return handle_segment(event.segment(), std::move(descriptor));
    case Event::kSegmentGone:
      return ledger_.remove_segment(event.segment_gone());
    case Event::kReadable:
      if (Endpoint* receiver = find_endpoint(event.readable()); receiver != nullptr && receiver->readable) {
        receiver->readable->raise();
      }
      return;
    case Event::kRefusal:
      if (Endpoint* sender = find_endpoint(event.refusal().handle())) {
        sender->late_refusal =
            base::error(proto::read_failure(event.refusal().failure()).code(),
                        "an earlier send was refused: {}", event.refusal().failure().message());
      }
      return;
    case Event::kTrimForMs:
      trim_at_once_until_ = Clock::now() + std::chrono::milliseconds(event.trim_for_ms());
      return housekeeper_signal_.raise();
    case Event::kFarewell:
      return lose(proto::read_failure(event.farewell()));
    case Event::kReturned:
      if (!end_loan(proto::read_id(event.returned())))
        throw ProtocolError("what was returned was never lent");
      return;
    case Event::kOwnerGone:
      if (auto* segment = ledger_.find_segment<cuda::Segment>(event.owner_gone())) segment->mark_owner_gone();
      return;
    case Event::kPunched:
      return handle_punched(event.punched());
    case Event::BODY_NOT_SET:
      return;
  }
}

void Connection::handle_reply(wire::Reply& reply) {
  const auto pending = calls_.find(reply.id());
  if (pending == calls_.end() || pending->second.reply) throw ProtocolError("a reply answers no call");
  if (pending->second.on_reply) return calls_.extract(pending).mapped().on_reply(reply);
  if (!pending->second.abandoned) {
    pending->second.reply = std::move(reply);
    return;
  }
  const std::shared_ptr<Endpoint> source = std::move(calls_.extract(pending).mapped().source);
  decline(reply, source.get());
  // The first cancellation may have overtaken a call that then won the right to make a name.
  cancel(reply.id());
  if (source) end_call_on(*source);
}

void Connection::handle_freed(const wire::Freed& freed) {
  if (freed.offset_size() != freed.segment_size() || freed.bytes_size() != freed.segment_size()) {
    throw ProtocolError("the lists of freed storages differ in length");
  }
  for (int at = 0; at < freed.segment_size(); ++at) {
    free_block({freed.segment(at), freed.offset(at), freed.bytes(at)});
  }
}

void Connection::handle_segment(const wire::Segment& segment, base::Fd descriptor) {
  try {
    const bool is_borrowed = !segment.ipc_handle().empty();
    if (!descriptor && !is_borrowed) throw base::system_failure("receive shared memory", EMFILE);
    if (segment.has_device()) {
      const cuda::Segment::Facts facts{proto::read_id(segment.device()), segment.bytes(), segment.sealed(),
                                       is_borrowed};
      return ledger_.add_segment(
          segment.id(), std::make_shared<cuda::Segment>(facts, std::move(descriptor), segment.ipc_handle()));
    }
    const auto state = segment.sealed() ? proto::SegmentState::sealed : proto::SegmentState::writable;
    ledger_.add_segment(segment.id(), std::make_shared<Mapping>(descriptor, state));
  } catch (const Error& reason) {
    ledger_.add_segment(segment.id(), reason);
    wire::Request request;
    request.set_forget_segment(segment.id());
    notify(request);
  }
}

void Connection::handle_punched(const wire::Pieces& pieces) {
  const proto::Pieces punched{pieces.first(), pieces.count()};
  if (const auto* mapping = ledger_.find_segment<const Mapping>(pieces.segment())) {
    cuda::expire_pins({mapping->data() + punched.offset(), punched.bytes()});
  }
}

bool Connection::end_loan(proto::StorageId id) {
  std::optional<cuda::Lender::Ended> ended = lender_->end(id);
  if (!ended) return false;
  if (ended->was_last_of_block) disown(ended->loan.spec.segment);
  cuda::in_background([doomed = std::move(ended->loan)] {});
  return true;
}

void Connection::decline(wire::Reply& reply, const Endpoint* source) {
  wire::Request request;
  wire::GiveBack& values = *request.mutable_give_back();
  values.mutable_bundles()->Swap(reply.mutable_bundles());
  if (source != nullptr && !values.bundles().empty()) {
    values.set_handle(source->id);
    notify(request);
  }
  for (const wire::Bundle& bundle : values.bundles()) {
    for (const proto::StorageSpec& storage : proto::read_storages(bundle.storages()))
      ledger_.release(storage, 1);
  }
  note_chore();
}

void Connection::give_up(const proto::StorageSpec& spec, std::uint64_t holds) noexcept {
  if (holds == 0 && end_loan(spec.id)) return;
  // With no broker to say when the last hold has gone, no byte is ever reused.
  if (lost_) return;
  if (holds == 0) {
    if (spec.segment != proto::no_segment) free_block({spec.segment, spec.offset, spec.bytes});
    return;
  }
  ledger_.release(spec, holds);
  // A forked child has no housekeeper until its first call, and needs one only if the socket is full.
  if (ledger_.releases_are_urgent() || !housekeeper_) {
    queue_releases();
    send_queued();
    if (!transport_->has_backlog()) return;
    start_housekeeper();
  }
  note_chore();
}

void Connection::free_block(const Arena::Block& block) {
  if (device_arena_.has(block.segment)) device_arena_.give_back(block);
  if (arena_.has(block.segment)) arena_.give_back(block);
  note_chore();
}

void Connection::disown(proto::SegmentId segment) {
  wire::Request request;
  request.set_disown(segment);
  notify(request);
}

std::shared_ptr<Endpoint> Connection::open_endpoint(Lock& lock, wire::Open request, const BusState& opener) {
  auto endpoint = std::make_shared<Endpoint>(
      Endpoint{++last_handle_, request.role(), request.name(), &opener, request.drop_oldest()});
  request.set_handle(endpoint->id);
  wire::Request open;
  *open.mutable_open() = std::move(request);
  // Credit comes before the reply.
  endpoints_.emplace(endpoint->id, endpoint);
  ++endpoint->calls_in_flight;
  try {
    const wire::Reply reply = despite_crashes([&] { return call(lock, open); });
    endpoint->capacity = reply.number();
    endpoint->serial = reply.serial();
  } catch (const Error&) {
    endpoints_.erase(endpoint->id);
    throw;
  }
  endpoint->opened = true;
  end_call_on(*endpoint);
  return endpoint;
}

int Connection::watch_endpoint(Endpoint& endpoint) {
  if (endpoint.readable) return endpoint.readable->descriptor();
  const int descriptor = endpoint.readable.emplace().descriptor();
  ++watched_endpoints_;
  housekeeper_signal_.raise();
  wire::Request request;
  request.set_watch(endpoint.id);
  notify(request);
  return descriptor;
}

void Connection::close_endpoint(const Lock& held, Endpoint& endpoint) {
  if (std::exchange(endpoint.closed, true)) return;
  if (endpoint.readable) {
    endpoint.readable->raise();
    --watched_endpoints_;
  }
  if (endpoint.calls_in_flight > 0) end_closed_waits(held);
  ++endpoint.calls_in_flight;
  end_call_on(endpoint);
}

void Connection::close_endpoints_of(const Lock& held, const BusState& opener) {
  std::vector<std::shared_ptr<Endpoint>> opened;
  for (const auto& [id, endpoint] : endpoints_) {
    if (endpoint->opener == &opener) opened.push_back(endpoint);
  }
  for (const auto& endpoint : opened) close_endpoint(held, *endpoint);
}

void Connection::end_call_on(Endpoint& endpoint) {
  if (--endpoint.calls_in_flight > 0 || !endpoint.closed || !std::exchange(endpoint.opened, false)) return;
  wire::Request request;
  request.set_close(endpoint.id);
  notify(request);
  endpoints_.erase(request.close());
}

Endpoint* Connection::find_endpoint(proto::HandleId id) {
  const auto found = endpoints_.find(id);
  return found == endpoints_.end() ? nullptr : found->second.get();
}

// The socket stays open, so that a broker which is still there keeps this process's holds.
void Connection::lose(const Error& reason) {
  if (lost_) return;
  lost_ = reason;
  std::erase_if(calls_, [](const auto& pending) { return pending.second.abandoned; });
  for (const auto& [id, endpoint] : endpoints_) {
    if (endpoint->readable) endpoint->readable->raise();
  }
  wake_waiters();
  housekeeper_signal_.raise();
}

void Connection::lose(const ProtocolError& violation) {
  lose(base::error(ErrorCode::broker_lost, "the broker broke the protocol: {}", violation.what()));
}

}  // namespace tensorbus::detail
