#include "daemon/server/session.h"

#include <fmt/format.h>

#include "proto/protocol_error.h"

namespace tensorbus::server {

Session::Session(core::PeerId peer, base::SharedFd socket, journal::Gatherer& recorder,
                 std::vector<core::PeerId>& changed)
    : peer_(peer), socket_(std::move(socket)), recorder_(recorder), changed_(changed) {
  note_change();
}

void Session::note_change() {
  if (!std::exchange(has_changed_, true)) changed_.push_back(peer_);
}

std::optional<std::size_t> Session::peek(const Peek& look, std::size_t most_bytes) {
  const auto receive = [this, &look](std::span<char> space, std::deque<base::Fd>& places) {
    const ssize_t count = look(space, unhandled_files_);
    for (; places.size() < unhandled_files_.size(); places.emplace_back())
      unconsumed_files_.push_back(unhandled_files_[places.size()]);
    return count;
  };
  const std::optional<std::size_t> bytes = reader_.fill(receive, most_bytes);
  read_ += bytes.value_or(0);
  note_change();
  return bytes;
}

std::optional<Session::Input> Session::next_input() {
  const std::optional<proto::Frame> frame = reader_.next();
  if (!frame) return std::nullopt;
  note_change();
  Input input{frame->payload, nullptr};
  if (unhandled_files_.size() > reader_.descriptors().size()) {
    input.descriptor = std::move(unhandled_files_.front());
    unhandled_files_.pop_front();
  }
  return input;
}

std::deque<base::SharedFd> Session::skip_input() {
  reader_ = {};
  note_change();
  return std::exchange(unhandled_files_, {});
}

void Session::note_consumed(std::uint64_t bytes) {
  consumed_ += bytes;
  if (unconsumed() == 0) unconsumed_files_.clear();
  note_change();
}

void Session::begin_call(proto::RequestId id) {
  if (id <= last_call_) throw proto::ProtocolError("a call's id is not larger than the last");
  last_call_ = id;
  ++open_calls_;
}

std::uint64_t Session::begin_handling(const wire::Request& request) {
  // More than one, because a broker that is killed from outside has some request in hand too.
  constexpr std::uint64_t most_faults = 3;
  note_change();
  in_hand_ = request.id();
  const std::uint64_t number = in_hand_ != 0 ? 2 * in_hand_ + 1 : 2 * (read_ - reader_.unread().size());
  has_suspect_in_hand_ = number == suspect_;
  if (has_suspect_in_hand_ && faults_ >= most_faults)
    throw proto::ProtocolError(
        fmt::format("the broker has crashed {} times in one of its requests", faults_));
  return number;
}

void Session::end_handling(wire::Request& request, core::Time since) {
  if (has_suspect_in_hand_) faults_ = 0;
  if (std::exchange(in_hand_, 0) != 0) put_off(request, since);
}

void Session::put_off(wire::Request& request, core::Time since) {
  const proto::RequestId id = request.id();
  record_call(recorder_, id, &waiting_.emplace(id, WaitingCall{since, std::move(request)}).first->second);
}

void Session::forbid_wait(proto::RequestId id) {
  const auto found = waiting_.find(id);
  if (found == waiting_.end() || !found->second.request.has_receive()) return;
  found->second.request.mutable_receive()->set_wait(false);
  record_call(recorder_, id, &found->second);
}

std::pair<wire::Request, core::Time> Session::take_put_off(proto::RequestId id) {
  WaitingCall call = std::move(waiting_.extract(id).mapped());
  record_call(recorder_, id, nullptr);
  return {std::move(call.request), call.since};
}

void Session::add_for_child(std::vector<core::Hold> storages, std::string_view table,
                            const base::SharedFd& mark) {
  std::ranges::move(storages, std::back_inserter(for_child_.storages));
  for_child_.table += table;
  if (mark) for_child_.mark = mark;
  if (for_child_.storages.size() > proto::max_held_storages)
    throw proto::ProtocolError("a fork has too many storages");
}

Session::ForChild Session::take_for_child() {
  recorded_.for_child = 0;
  return std::exchange(for_child_, {});
}

void Session::send(const wire::Event& event, base::SharedFd descriptor) {
  // Only calls that were already waiting can take it this far. One record of the journal must hold it.
  constexpr std::size_t most_backlog = std::size_t{1} << 30;
  note_change();
  if (!writer_) return;
  send_freed();
  writer_->append(event, std::move(descriptor));
  if (backlog() <= most_backlog) return;
  stop_writing();
  expelled = true;
}

void Session::send_reply(const wire::Event& event, const core::Delivery& delivery) {
  --open_calls_;
  if (event.reply().id() == in_hand_) {
    in_hand_ = 0;
  } else {
    waiting_.erase(event.reply().id());
    record_call(recorder_, event.reply().id(), nullptr);
  }
  send(event);
  if (delivery.source == 0) return;
  ++deliveries_;
  undelivered_.push_back({delivery.source,
                          {delivery.bundles.begin(), delivery.bundles.end()},
                          writer_ ? writer_->appended() : 0});
}

bool Session::note_freed(const proto::StorageSpec& storage) {
  constexpr std::uint64_t bytes_worth_a_wake_up = 1 << 20;
  constexpr int most_in_a_frame = 4096;
  if (!writer_) return false;
  note_change();
  wire::Freed& freed = *freed_.mutable_freed();
  freed.add_segment(storage.segment);
  freed.add_offset(storage.offset);
  freed.add_bytes(storage.bytes);
  freed_bytes_ += storage.bytes;
  if (freed.segment_size() < most_in_a_frame) return freed_bytes_ >= bytes_worth_a_wake_up;
  send_freed();
  return true;
}

void Session::send_freed() {
  if (!writer_ || freed_.freed().segment_size() == 0) return;
  writer_->append(freed_);
  freed_.mutable_freed()->Clear();
}

proto::FrameWriter::Status Session::flush(const proto::FrameWriter::Send& write) {
  if (!writer_) return proto::FrameWriter::Status::broken;
  freed_bytes_ = 0;
  const auto status =
      writer_->flush(socket(), [this, &write](std::string_view bytes, const base::Fd* descriptor) {
        const ssize_t count = write(bytes, descriptor);
        note_change();
        return count;
      });
  while (!undelivered_.empty() && undelivered_.front().reply_end <= writer_->written())
    undelivered_.pop_front();
  return status;
}

void Session::stop_writing() {
  writer_.reset();
  note_change();
}

std::optional<Session::Undelivered> Session::take_undelivered() {
  if (undelivered_.empty()) return std::nullopt;
  note_change();
  Undelivered newest = std::move(undelivered_.back());
  undelivered_.pop_back();
  return newest;
}

}  // namespace tensorbus::server
