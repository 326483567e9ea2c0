#include "daemon/server/session.h"

#include <fcntl.h>
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "proto/bundle.h"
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

void Session::save(core::Saver& saver, const std::function<std::string(const base::Fd&)>& name_of) {
  send_freed();
  // That has emptied `freed`. No call is `in_hand` between turns, and the waiting ones give `open_calls`
  // again.
  const auto& [is_greeted, from_fork, is_expelled, for_child, peer, socket, reader, writer, last_call,
               open_calls, in_hand, waiting, freed, freed_bytes, undelivered] = *this;
  journal::Record record;
  journal::Session& saved = *record.mutable_session();
  saved.set_greeted(is_greeted);
  saved.set_is_from_fork(from_fork);
  saved.set_expelled(is_expelled);
  for (const core::Hold& storage : for_child)
    proto::append_storage(*saved.mutable_inherited(), storage->spec());
  saved.set_peer(peer);
  saved.set_unread(std::string(reader.unread()));
  for (const base::Fd& file : reader.descriptors()) saved.add_unread_files(file ? name_of(file) : "");
  if (writer) {
    saved.set_can_write(true);
    saved.set_written(writer->written());
    saved.set_unwritten(std::string(writer->unwritten()));
    for (const auto& [position, file] : writer->attachments()) {
      journal::Session::Attachment& attachment = *saved.add_attachments();
      attachment.set_position(position);
      attachment.set_file(name_of(*file));
    }
  }
  saved.set_last_call(last_call);
  for (const auto& [id, call] : waiting) {
    journal::Session::WaitingCall& entry = *saved.add_waiting();
    entry.set_since_ns(core::nanoseconds_of(call.since));
    *entry.mutable_request() = call.request;
  }
  for (const auto& [source, bundles, reply_end] : undelivered) {
    journal::Session::Undelivered& entry = *saved.add_undelivered();
    entry.set_source(source);
    entry.set_reply_end(reply_end);
    for (const core::SharedBundle& bundle : bundles) entry.add_bundles(saver.number_of(bundle));
  }
  saver.write(record);
}

void Session::restore(journal::Session& saved, core::Restorer& restorer,
                      const std::function<base::SharedFd(const std::string&)>& file_named) {
  core::check_record(!saved.greeted() || restorer.connected.contains(peer_), "client");
  greeted = saved.greeted();
  is_from_fork = saved.is_from_fork();
  expelled = saved.expelled();
  inherited = restorer.storages_in(saved.inherited());
  last_call_ = saved.last_call();
  open_calls_ = static_cast<std::size_t>(saved.waiting_size());

  std::deque<base::Fd> unread_files;
  for (const std::string& name : saved.unread_files())
    unread_files.emplace_back(name.empty() ? -1 : fcntl(file_named(name)->get(), F_DUPFD_CLOEXEC, 0));
  reader_ = proto::FrameReader(saved.unread(), std::move(unread_files));

  std::deque<proto::FrameWriter::Attachment> attachments;
  for (const journal::Session::Attachment& entry : saved.attachments()) {
    const std::uint64_t earliest = attachments.empty() ? saved.written() : attachments.back().position + 1;
    core::check_record(
        entry.position() >= earliest && entry.position() - saved.written() < saved.unwritten().size(),
        "attachment");
    attachments.push_back({entry.position(), file_named(entry.file())});
  }
  writer_.emplace(saved.written(), std::move(*saved.mutable_unwritten()), std::move(attachments));
  if (!saved.can_write()) stop_writing();

  for (const journal::Session::Undelivered& entry : saved.undelivered()) {
    std::vector<core::SharedBundle> bundles;
    for (const std::uint64_t number : entry.bundles()) bundles.push_back(restorer.bundle_at(number));
    undelivered_.push_back({entry.source(), std::move(bundles), entry.reply_end()});
  }
}

}  // namespace tensorbus::server
