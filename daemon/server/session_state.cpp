// How a Session records and restores itself.
#include <algorithm>
#include <ranges>

#include "daemon/core/restorer.h"
#include "daemon/journal/conversions.h"
#include "daemon/server/session.h"

namespace tensorbus::server {
namespace {

std::string_view last_bytes(std::string_view bytes, std::uint64_t count) {
  return bytes.substr(bytes.size() - std::min<std::uint64_t>(count, bytes.size()));
}

}  // namespace

void Session::record_changes() {
  send_freed();
  record(recorder_, recorded_);
  recorded_ = {read_, written() + backlog(), deliveries_, for_child_.table.size()};
  has_changed_ = false;
}

void Session::save(journal::Gatherer& recorder) const {
  record(recorder, {});
  for (const auto& [id, call] : waiting_) record_call(recorder, id, &call);
}

void Session::record(journal::Gatherer& recorder, const Recorded& known) const {
  // The calls that are `waiting` have records of their own, and give `open_calls` again. None is `in_hand` at
  // a commit, and what was `freed` is in the writer by then.
  const auto& [is_greeted, from_fork, is_expelled, peer, socket, own_recorder, changed, has_changed, recorded,
               reader, unhandled_files, unconsumed_files, read, consumed, last_call, open_calls, in_hand,
               has_suspect_in_hand, waiting, suspect, faults, for_child, writer, freed, freed_bytes,
               undelivered, deliveries] = *this;
  const std::string_view input = last_bytes(reader.unread(), read - known.read);
  const std::string_view output =
      writer ? last_bytes(writer->unwritten(), writer->appended() - known.appended) : "";
  const std::string_view table = std::string_view(for_child.table).substr(known.for_child);
  const auto new_deliveries =
      std::ranges::subrange(undelivered.end() - static_cast<std::ptrdiff_t>(std::min<std::uint64_t>(
                                                    deliveries - known.deliveries, undelivered.size())),
                            undelivered.end());
  for (const Undelivered& batch : new_deliveries) {
    for (const core::SharedBundle& bundle : batch.bundles) recorder.number_of(bundle);
  }

  journal::Session& saved = *recorder.batch(input.size() + output.size() + table.size()).add_sessions();
  saved.set_peer(peer);
  saved.set_socket(recorder.name_of(socket));
  saved.set_greeted(is_greeted);
  saved.set_is_from_fork(from_fork);
  saved.set_expelled(is_expelled);
  saved.set_last_call(last_call);
  saved.set_suspect(suspect);
  saved.set_faults(faults);
  saved.set_read(read);
  saved.set_consumed(consumed);
  if (!input.empty()) saved.mutable_unhandled()->assign(input);
  saved.set_unhandled_count(reader.unread().size());
  for (const base::SharedFd& file : unhandled_files) saved.add_unhandled_files(recorder.name_of(file));
  if (!table.empty()) saved.mutable_for_child()->assign(table);
  saved.set_for_child_count(for_child.table.size());
  if (for_child.mark) saved.set_childs_mark(recorder.name_of(for_child.mark));
  for (const auto& [source, bundles, reply_end] : new_deliveries) {
    journal::Session::Undelivered& entry = *saved.add_undelivered();
    entry.set_source(source);
    entry.set_reply_end(reply_end);
    for (const core::SharedBundle& bundle : bundles) entry.add_bundles(bundle->number);
  }
  saved.set_undelivered_count(undelivered.size());
  if (!writer) return;

  saved.set_can_write(true);
  saved.set_written(writer->written());
  if (!output.empty()) saved.mutable_unwritten()->assign(output);
  saved.set_unwritten_count(writer->backlog());
  const auto& attachments = writer->attachments();
  for (auto next = std::ranges::lower_bound(attachments, known.appended, {},
                                            &proto::FrameWriter::Attachment::position);
       next != attachments.end(); ++next) {
    journal::Session::Attachment& entry = *saved.add_attachments();
    entry.set_position(next->position);
    entry.set_file(recorder.name_of(next->descriptor));
  }
  saved.set_attachments_count(attachments.size());
}

void Session::record_call(journal::Gatherer& recorder, proto::RequestId id, const WaitingCall* call) const {
  journal::WaitingCall& saved =
      *recorder.batch(call != nullptr ? call->request.ByteSizeLong() : 0).add_calls();
  saved.set_peer(peer_);
  saved.set_id(id);
  if (call == nullptr) return;
  saved.set_since_ns(journal::nanoseconds_of(call->since));
  call->request.SerializeToString(saved.mutable_request());
}

void Session::restore(core::Restorer& restorer, journal::Contents& contents) {
  journal::Session& saved = contents.sessions.at(peer_);
  core::check_record(saved.greeted() == restorer.saved.peers.contains(peer_) &&
                         saved.consumed() <= saved.read() && saved.unhandled().size() <= saved.read(),
                     "client");
  greeted = saved.greeted();
  is_from_fork = saved.is_from_fork();
  expelled = saved.expelled();
  last_call_ = saved.last_call();
  suspect_ = saved.suspect();
  faults_ = saved.faults();
  read_ = saved.read();
  consumed_ = saved.consumed();
  for (const std::string& name : saved.unhandled_files())
    unhandled_files_.push_back(restorer.file_named(name));
  reader_ = proto::FrameReader(saved.unhandled(), std::deque<base::Fd>(unhandled_files_.size()));
  for_child_ = {restorer.storages_in(saved.for_child()), saved.for_child(),
                restorer.file_named(saved.childs_mark())};
  restore_output(restorer, saved);

  const auto& calls = contents.calls;
  for (const auto& [call, entry] :
       std::ranges::subrange(calls.lower_bound({peer_, 0}), calls.upper_bound({peer_, UINT64_MAX}))) {
    WaitingCall& waiting = waiting_[call.request];
    waiting.since = journal::time_at(entry.since_ns());
    core::check_record(waiting.request.ParseFromString(entry.request()) &&
                           waiting.request.id() == call.request && call.request != 0,
                       "call");
  }
  open_calls_ = waiting_.size();
  recorded_ = {read_, written() + backlog(), deliveries_, for_child_.table.size()};
}

// The last write before a crash is in `written`, but the lists do not know of it.
void Session::restore_output(core::Restorer& restorer, journal::Session& saved) {
  std::deque<proto::FrameWriter::Attachment> attachments;
  for (const journal::Session::Attachment& entry : saved.attachments()) {
    if (entry.position() < saved.written()) continue;
    base::SharedFd file = restorer.file_named(entry.file());
    core::check_record((attachments.empty() || entry.position() > attachments.back().position) &&
                           entry.position() - saved.written() < saved.unwritten().size(),
                       "attachment");
    if (file) attachments.push_back({entry.position(), std::move(file)});
  }
  writer_.emplace(saved.written(), std::move(*saved.mutable_unwritten()), std::move(attachments));
  if (!saved.can_write()) writer_.reset();

  for (const journal::Session::Undelivered& entry : saved.undelivered()) {
    if (writer_ && entry.reply_end() <= saved.written()) continue;
    std::vector<core::SharedBundle> bundles;
    for (const std::uint64_t number : entry.bundles()) bundles.push_back(restorer.bundle_at(number));
    undelivered_.push_back({entry.source(), std::move(bundles), entry.reply_end()});
  }
  deliveries_ = undelivered_.size();
}

}  // namespace tensorbus::server
