#include "daemon/server/session.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {

void Session::begin_call(proto::RequestId id) {
  if (id <= last_call_) throw proto::ProtocolError("a call's id is not larger than the last");
  last_call_ = id;
  ++open_calls_;
}

void Session::end_handling(wire::Request& request, core::Time now) {
  if (const proto::RequestId id = std::exchange(in_hand_, 0); id != 0)
    waiting_.emplace(id, WaitingCall{now, std::move(request)});
}

void Session::send(const wire::Event& event, base::SharedFd descriptor) {
  if (!writer_) return;
  send_freed();
  writer_->append(event, std::move(descriptor));
}

void Session::send_reply(const wire::Event& event, const core::Delivery& delivery) {
  --open_calls_;
  if (event.reply().id() == in_hand_) {
    in_hand_ = 0;
  } else {
    waiting_.erase(event.reply().id());
  }
  send(event);
  if (delivery.source == 0) return;
  undelivered_.push_back({delivery.source,
                          {delivery.bundles.begin(), delivery.bundles.end()},
                          writer_ ? writer_->appended() : 0});
}

bool Session::note_freed(const proto::StorageSpec& storage) {
  constexpr std::uint64_t bytes_worth_a_wake_up = 1 << 20;
  constexpr int most_in_a_frame = 4096;
  if (!writer_) return false;
  wire::Freed& freed = *freed_.mutable_freed();
  freed.add_segment(storage.segment);
  freed.add_offset(storage.offset);
  freed.add_bytes(storage.bytes);
  freed_bytes_ += storage.bytes;
  if (freed_bytes_ < bytes_worth_a_wake_up && freed.segment_size() < most_in_a_frame) return false;
  send_freed();
  return true;
}

void Session::send_freed() {
  if (!writer_ || std::exchange(freed_bytes_, 0) == 0) return;
  writer_->append(freed_);
  freed_.mutable_freed()->Clear();
}

proto::FrameWriter::Status Session::flush() {
  if (!writer_) return proto::FrameWriter::Status::broken;
  send_freed();
  const auto status = writer_->flush(socket());
  while (!undelivered_.empty() && undelivered_.front().reply_end <= writer_->written())
    undelivered_.pop_front();
  return status;
}

void Session::stop_writing() { writer_.reset(); }

std::optional<Session::Undelivered> Session::take_undelivered() {
  if (undelivered_.empty()) return std::nullopt;
  Undelivered newest = std::move(undelivered_.back());
  undelivered_.pop_back();
  return newest;
}

}  // namespace tensorbus::server
