#include "daemon/journal/records.h"

#include <cstring>

#include "base/errors.h"
#include "daemon/server/bundles.h"
#include "daemon/store/inheritance.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::journal {
namespace {

using journal::Record;

constexpr std::string_view magic = "tensorbus journal\n";

void append_word(std::string& bytes, std::size_t number) {
  const auto word = static_cast<std::uint32_t>(number);
  bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
}

std::optional<std::uint32_t> take_word(std::string_view& bytes) {
  std::uint32_t word = 0;
  if (bytes.size() < sizeof word) return std::nullopt;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

}  // namespace

std::string journal_header() {
  std::string bytes(magic);
  append_word(bytes, journal_version);
  return bytes;
}

void append_framed(std::string& bytes, const Record& record) {
  append_word(bytes, record.ByteSizeLong());
  if (!record.AppendToString(&bytes))
    throw base::error(ErrorCode::unavailable, "a record is too large for the journal");
}

std::string segment_file_name(core::SegmentId segment, proto::SegmentState state) {
  return store::file_name(
      state == proto::SegmentState::staged ? store::FileKind::staged_segment : store::FileKind::segment,
      segment);
}

Record record_of(const core::Segment& segment) {
  Record record;
  journal::Segment& saved = *record.mutable_segment();
  saved.set_id(segment.id());
  saved.set_bytes(segment.file().bytes);
  saved.set_state(static_cast<std::uint32_t>(segment.file().state));
  saved.set_owner(segment.owner().value_or(0));
  if (!segment.is_on_device()) return record;
  proto::write_id(*saved.mutable_device(), segment.file().device);
  saved.set_device_quota(segment.quota().limit);
  saved.set_ipc_handle(segment.file().ipc_handle);
  return record;
}

Record record_of(const std::string& name, std::uint64_t version, const core::Stored& stored) {
  Record record;
  journal::Name& saved = *record.mutable_name();
  saved.set_name(name);
  saved.set_version(version);
  if (stored.bundle) server::write_bundle(*saved.mutable_bundle(), *stored.bundle);
  saved.set_readonly(stored.readonly);
  if (stored.tag) saved.set_tag(*stored.tag);
  return record;
}

Record record_of(std::span<const core::Binding> bindings) {
  Record record;
  for (const auto& [meta, real] : bindings) {
    proto::append_storage(*record.mutable_bindings()->mutable_metas(), meta);
    proto::append_storage(*record.mutable_bindings()->mutable_reals(), real);
  }
  return record;
}

Record record_of(const core::ChannelEnd& end) {
  Record record;
  journal::End& saved = *record.mutable_end();
  saved.set_name(end.name);
  saved.set_serial(end.serial);
  saved.set_state(static_cast<std::uint32_t>(end.state));
  saved.set_capacity(end.capacity);
  return record;
}

Record use_record(core::SegmentId segment, core::PeerId peer) {
  Record record;
  record.mutable_use()->set_segment(segment);
  record.mutable_use()->set_peer(peer);
  return record;
}

Record peer_record(core::PeerId peer, const std::string& description) {
  Record record;
  record.mutable_peer()->set_id(peer);
  record.mutable_peer()->set_description(description);
  return record;
}

Contents::Contents(std::string_view bytes) {
  if (!bytes.starts_with(magic)) throw proto::ProtocolError("the journal has no header");
  bytes.remove_prefix(magic.size());
  if (const std::uint32_t version = take_word(bytes).value_or(0); !can_read_journal(version)) {
    throw base::error(ErrorCode::unavailable,
                      "the journal is of version {}, and this tensorbusd reads version {}", version,
                      journal_version);
  }
  Record record;
  for (auto length = take_word(bytes); length && *length <= bytes.size(); length = take_word(bytes)) {
    if (!record.ParseFromArray(bytes.data(), static_cast<int>(*length)))
      throw proto::ProtocolError("the journal has a malformed record");
    bytes.remove_prefix(*length);
    apply(record);
  }
}

void Contents::apply(Record& record) {
  switch (record.body_case()) {
    case Record::kStart:
      start = record.start();
      return;
    case Record::kPeer:
      start.set_last_peer(std::max(start.last_peer(), record.peer().id()));
      peers[record.peer().id()] = record.peer();
      return;
    case Record::kPeerGone:
      peers.erase(record.peer_gone());
      return;
    case Record::kSegment:
      start.set_last_segment(std::max(start.last_segment(), record.segment().id()));
      segments[record.segment().id()] = record.segment();
      return;
    case Record::kSegmentGone:
      segments.erase(record.segment_gone());
      return;
    case Record::kUse:
      uses.emplace(record.use().segment(), record.use().peer());
      return;
    case Record::kName:
      return apply(*record.mutable_name());
    case Record::kBindings:
      return apply(record.bindings());
    case Record::kUnbound:
      bindings.erase(proto::read_id(record.unbound()));
      return;
    case Record::kGrown:
      return grown.push_back(record.grown());
    case Record::kEnd:
      ends[record.end().serial()] = record.end();
      return;
    case Record::kAnswer:
      answers.emplace_back(proto::read_id(record.answer().token()), record.answer().number());
      return;
    default:
      return handed_over.push_back(std::move(record));
  }
}

void Contents::apply(const journal::Bindings& tables) {
  const std::vector<proto::StorageSpec> metas = proto::read_storages(tables.metas());
  const std::vector<proto::StorageSpec> reals = proto::read_storages(tables.reals());
  for (std::size_t at = 0; at < metas.size(); ++at) {
    if (at >= reals.size() || metas[at].kind != StorageKind::meta || reals[at].kind == StorageKind::meta)
      throw proto::ProtocolError("the journal has an impossible binding");
    bindings.try_emplace(metas[at].id, metas[at], reals[at]);
  }
}

void Contents::apply(journal::Name& name) {
  start.set_last_version(std::max(start.last_version(), name.version()));
  if (name.has_token()) answers.emplace_back(proto::read_id(name.token()), name.version());
  if (name.has_bundle()) {
    names[name.name()].Swap(&name);
  } else {
    names.erase(name.name());
  }
}

}  // namespace tensorbus::journal
