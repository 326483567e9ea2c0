#include "daemon/journal/journal.h"

#include <sys/mman.h>

#include <algorithm>

#include "daemon/core/saver.h"
#include "daemon/journal/format.h"
#include "daemon/store/whole_file.h"
#include "proto/bundle.h"

namespace tensorbus::journal {
namespace {

constexpr std::uint64_t least_growth_bytes = 1 << 20;
constexpr std::size_t write_batch_bytes = 1 << 20;

}  // namespace

void Journal::rewrite(const std::function<void(const Sink&)>& write) {
  rewrite_at_bytes_ = bytes_ + least_growth_bytes;  // If this fails.
  base::Fd fresh(memfd_create("journal", MFD_CLOEXEC));
  if (!fresh) throw base::system_failure("create the journal");
  std::uint64_t written = 0;
  std::string batch = journal_header();
  const auto flush = [&] {
    store::write_at(fresh, written, batch);
    written += batch.size();
    batch.clear();
  };
  write([&](const Record& record) {
    append_framed(batch, record);
    if (batch.size() >= write_batch_bytes) flush();
  });
  flush();

  // A successor that finds both takes the newer.
  store_.keep(store::file_name(store::FileKind::journal, number_ + 1), fresh);
  store_.drop(store::file_name(store::FileKind::journal, number_++));
  file_ = std::move(fresh);
  bytes_ = written;
  rewrite_at_bytes_ = 2 * bytes_ + least_growth_bytes;
}

void Journal::append(const Record& record) {
  if (!file_) return;
  std::string framed;
  append_framed(framed, record);
  try {
    store::write_at(file_, bytes_, framed);
  } catch (const Error&) {
    // The rest of this record would be read after the next, as if it were one.
    if (ftruncate(file_.get(), static_cast<off_t>(bytes_)) != 0) std::abort();
    throw;
  }
  bytes_ += framed.size();
}

void Journal::append_or_rewrite_soon(const Record& record) noexcept {
  try {
    append(record);
  } catch (const Error&) {
    rewrite_at_bytes_ = 0;
  }
}

void Journal::keep_socket(core::PeerId peer, const base::Fd& socket) {
  store_.keep(store::file_name(store::FileKind::client, peer), socket);
}

void Journal::peer_gone(core::PeerId peer) {
  Record record;
  record.set_peer_gone(peer);
  append_or_rewrite_soon(record);
  store_.drop(store::file_name(store::FileKind::client, peer));
}

void Journal::name_put(const std::string& name, std::uint64_t version, const core::Stored& stored,
                       proto::Id128 token) {
  Record record = core::record_of(name, version, stored);
  const bool has_token = token != proto::Id128();
  if (has_token) proto::write_id(*record.mutable_name()->mutable_token(), token);
  append(record);
  if (has_token) remember({token, version});
}

void Journal::remember(const Answer& answer) {
  constexpr std::size_t most_remembered = 4096;
  if (latest_answers_.size() == most_remembered) latest_answers_.pop_front();
  latest_answers_.push_back(answer);
}

void Journal::inherit(std::span<const Answer> answers) {
  answers_.insert(answers.begin(), answers.end());
  for (const Answer& answer : answers) remember(answer);
}

void Journal::save_answers(const Sink& sink, bool has_ghosts) const {
  Record record;
  const auto save = [&](const Answer& answer) {
    proto::write_id(*record.mutable_answer()->mutable_token(), answer.first);
    record.mutable_answer()->set_number(answer.second);
    sink(record);
  };
  if (has_ghosts) std::ranges::for_each(answers_, save);
  std::ranges::for_each(latest_answers_, save);
}

void Journal::unbound(proto::StorageId meta) {
  Record record;
  proto::write_id(*record.mutable_unbound(), meta);
  append_or_rewrite_soon(record);
}

void Journal::bound(std::span<const core::Binding> bindings) { append(core::record_of(bindings)); }

void Journal::segment_ready(const core::Segment& segment) {
  if (!file_) return;
  if (const auto& descriptor = segment.file().descriptor)
    store_.keep(store::file_name(store::FileKind::segment, segment.id()), *descriptor);
  append(core::record_of(segment));
}

void Journal::segment_used(core::SegmentId segment, core::PeerId peer) {
  append_or_rewrite_soon(core::use_record(segment, peer));
}

void Journal::segment_gone(core::SegmentId segment) {
  if (!file_) return;
  Record record;
  record.set_segment_gone(segment);
  append_or_rewrite_soon(record);
  store_.drop(store::file_name(store::FileKind::segment, segment));
}

void Journal::grown(const proto::StorageSpec& meta) {
  Record record;
  proto::append_storage(*record.mutable_grown(), meta);
  append_or_rewrite_soon(record);
}

void Journal::channel_ended(const core::ChannelEnd& end) { append_or_rewrite_soon(core::record_of(end)); }

void Journal::peer_named(core::PeerId peer, const std::string& description) {
  append_or_rewrite_soon(core::peer_record(peer, description));
}

}  // namespace tensorbus::journal
