#include "daemon/server/event_writer.h"

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "proto/bundle.h"
#include "proto/failure.h"

namespace tensorbus::server {

using core::Call;
using core::PeerId;

namespace {

void write_seat(wire::Seat& target, core::SeatAtBoard seat) {
  target.set_serial(seat.serial);
  target.set_board(seat.board);
  target.set_number(seat.number);
  target.set_capacity(seat.capacity);
}

}  // namespace

EventWriter::Address* EventWriter::find(PeerId peer) {
  const auto found = addresses_.find(peer);
  return found == addresses_.end() ? nullptr : &found->second;
}

void EventWriter::flush_now(PeerId peer) {
  Address* address = find(peer);
  if (address != nullptr && !std::exchange(address->urgent, true)) urgent_.push_back(peer);
}

void EventWriter::flush_within(PeerId peer, std::chrono::milliseconds delay) {
  Address* address = find(peer);
  if (address != nullptr && !std::exchange(address->scheduled, true)) {
    scheduled_.emplace(std::chrono::steady_clock::now() + delay, peer);
  }
}

Session* EventWriter::take_due(core::Time now) {
  while (!scheduled_.empty() && scheduled_.begin()->first <= now) {
    const PeerId peer = scheduled_.extract(scheduled_.begin()).mapped();
    if (Address* address = find(peer)) address->scheduled = false;
    flush_now(peer);
  }
  while (!urgent_.empty()) {
    Address* address = find(urgent_.front());
    urgent_.pop_front();
    if (address == nullptr) continue;
    address->urgent = false;
    return address->session;
  }
  return nullptr;
}

std::optional<core::Time> EventWriter::next_deadline() const {
  if (scheduled_.empty()) return std::nullopt;
  return scheduled_.begin()->first;
}

void EventWriter::send(PeerId peer, const wire::Event& event, base::SharedFd descriptor) {
  if (const Address* address = find(peer)) address->session->send(event, std::move(descriptor));
  flush_now(peer);
}

void EventWriter::reply(Call call, wire::Event& event, const core::Delivery& delivery) {
  event.mutable_reply()->set_id(call.request);
  if (const Address* address = find(call.peer)) address->session->send_reply(event, delivery);
  flush_now(call.peer);
}

void EventWriter::answer(Call call, std::uint64_t number) {
  deliver(call, {.bundles = {}, .number = number});
}

void EventWriter::deliver(Call call, const core::Delivery& delivery) {
  wire::Event event;
  event.mutable_reply()->set_number(delivery.number);
  event.mutable_reply()->set_attempt(delivery.attempt);
  if (delivery.tag) event.mutable_reply()->set_tag(std::string(*delivery.tag));
  for (const core::SharedBundle& bundle : delivery.bundles) {
    wire::Bundle& target = *event.mutable_reply()->add_bundles();
    bundle->write_storages(*target.mutable_storages());
    target.set_nodes(bundle->nodes);
    if (!bundle->metadata.empty()) target.set_metadata(bundle->metadata);
  }
  reply(call, event, delivery);
}

void EventWriter::refuse(Call call, const Error& reason) {
  if (reason.code() == ErrorCode::out_of_memory) warnings_.add(WarningKind::out_of_memory, reason.what());
  wire::Event event;
  proto::write_failure(*event.mutable_reply()->mutable_failure(), reason);
  reply(call, event);
}

void EventWriter::refuse_unseen(Call call, std::span<const proto::DeviceId> devices) {
  wire::Event event;
  proto::write_failure(*event.mutable_reply()->mutable_failure(),
                       base::error(ErrorCode::unavailable,
                                   "the value has tensors on {}, which this client has not said that it sees",
                                   proto::describe_device(devices.front())));
  for (const proto::DeviceId device : devices)
    proto::write_id(*event.mutable_reply()->add_unseen_devices(), device);
  reply(call, event);
}

void EventWriter::raise_credit(PeerId peer, proto::HandleId handle, std::uint64_t limit) {
  wire::Event event;
  event.mutable_credit()->set_handle(handle);
  event.mutable_credit()->set_limit(limit);
  if (const Address* address = find(peer)) address->session->send(event);
}

void EventWriter::lower_credit(PeerId peer, proto::HandleId handle, std::uint64_t limit) {
  raise_credit(peer, handle, limit);
  // The sender must be able to read this before the caller that caused it reads its reply.
  Address* address = find(peer);
  if (address == nullptr) return;
  address->urgent = true;
  urgent_.push_front(peer);
}

void EventWriter::refuse_send(PeerId peer, proto::HandleId handle, const Error& reason) {
  if (reason.code() == ErrorCode::out_of_memory) warnings_.add(WarningKind::out_of_memory, reason.what());
  wire::Event event;
  event.mutable_refusal()->set_handle(handle);
  proto::write_failure(*event.mutable_refusal()->mutable_failure(), reason);
  send(peer, event);
}

void EventWriter::readable(PeerId peer, proto::HandleId handle) {
  wire::Event event;
  event.set_readable(handle);
  send(peer, event);
}

void EventWriter::cancelled(PeerId worker, proto::CallKey call) {
  wire::Event event;
  event.mutable_cancelled()->set_inbox(call.inbox);
  event.mutable_cancelled()->set_call(call.number);
  send(worker, event);
}

void EventWriter::caller_gone(PeerId worker, std::uint64_t inbox) {
  wire::Event event;
  event.set_caller_gone(inbox);
  send(worker, event);
}

void EventWriter::report_eviction(std::string_view what) { spdlog::info("{}", what); }

void EventWriter::share_board(PeerId peer, core::SeatAtBoard its_seat, const base::SharedFd& file) {
  wire::Event event;
  write_seat(*event.mutable_seat(), its_seat);
  send(peer, event, file);
}

void EventWriter::share_lane(PeerId peer, core::SeatAtBoard senders_seat, const base::SharedFd& file) {
  wire::Event event;
  write_seat(*event.mutable_lane(), senders_seat);
  send(peer, event, file);
}

void EventWriter::board_gone(PeerId peer, core::SeatAtBoard board) {
  wire::Event event;
  write_seat(*event.mutable_board_gone(), board);
  send(peer, event);
}

void EventWriter::share_segment(PeerId peer, proto::SegmentId segment, const core::SegmentFile& file) {
  wire::Event event;
  wire::Segment& shared = *event.mutable_segment();
  shared.set_id(segment);
  shared.set_sealed(file.state == proto::SegmentState::sealed);
  if (file.device != proto::host) {
    proto::write_id(*shared.mutable_device(), file.device);
    shared.set_bytes(file.bytes);
    shared.set_ipc_handle(file.ipc_handle);
  }
  send(peer, event, file.descriptor);
}

void EventWriter::segment_gone(PeerId peer, proto::SegmentId segment) {
  wire::Event event;
  event.set_segment_gone(segment);
  send(peer, event);
}

void EventWriter::owner_gone(PeerId peer, proto::SegmentId segment) {
  wire::Event event;
  event.set_owner_gone(segment);
  send(peer, event);
}

void EventWriter::punched(PeerId peer, proto::SegmentId segment, proto::Extent pages) {
  wire::Event event;
  proto::write_pages(*event.mutable_punched(), segment, pages);
  send(peer, event);
}

void EventWriter::returned(PeerId lender, proto::StorageId storage) {
  wire::Event event;
  proto::write_id(*event.mutable_returned(), storage);
  send(lender, event);
}

void EventWriter::freed(PeerId owner, const proto::StorageSpec& storage) {
  constexpr std::chrono::milliseconds longest_ride{10};
  const Address* address = find(owner);
  if (address == nullptr) return;
  if (address->session->note_freed(storage)) return flush_now(owner);
  flush_within(owner, longest_ride);
}

void EventWriter::ask_to_trim(PeerId owner, std::chrono::milliseconds period) {
  wire::Event event;
  event.set_trim_for_ms(static_cast<std::uint32_t>(period.count()));
  send(owner, event);
}

void EventWriter::punch(const base::SharedFd& file, std::uint64_t offset, std::uint64_t bytes) {
  if (file) punches_.push_back({file, offset, bytes});
}

}  // namespace tensorbus::server
