#include "daemon/core/saver.h"

#include "daemon/core/storages.h"
#include "proto/bundle.h"

namespace tensorbus::core {

std::uint64_t Saver::number_of(const SharedBundle& bundle) {
  const auto [entry, is_new] = numbers_.emplace(bundle.get(), numbers_.size());
  if (is_new) {
    journal::Record record;
    bundle->write_to(*record.mutable_bundle());
    write(record);
  }
  return entry->second;
}

std::uint64_t nanoseconds_of(Time time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

journal::Record record_of(const Segment& segment) {
  journal::Record record;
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

journal::Record record_of(const std::string& name, std::uint64_t version, const Stored& stored) {
  journal::Record record;
  journal::Name& saved = *record.mutable_name();
  saved.set_name(name);
  saved.set_version(version);
  if (stored.bundle) stored.bundle->write_to(*saved.mutable_bundle());
  saved.set_readonly(stored.readonly);
  if (stored.tag) saved.set_tag(*stored.tag);
  return record;
}

journal::Record record_of(std::span<const Binding> bindings) {
  journal::Record record;
  for (const auto& [meta, real] : bindings) {
    proto::append_storage(*record.mutable_bindings()->mutable_metas(), meta);
    proto::append_storage(*record.mutable_bindings()->mutable_reals(), real);
  }
  return record;
}

journal::Record record_of(const ChannelEnd& end) {
  journal::Record record;
  journal::End& saved = *record.mutable_end();
  saved.set_name(end.name);
  saved.set_serial(end.serial);
  saved.set_state(static_cast<std::uint32_t>(end.state));
  saved.set_capacity(end.capacity);
  return record;
}

journal::Record use_record(SegmentId segment, PeerId peer) {
  journal::Record record;
  record.mutable_use()->set_segment(segment);
  record.mutable_use()->set_peer(peer);
  return record;
}

journal::Record peer_record(PeerId peer, const std::string& description) {
  journal::Record record;
  record.mutable_peer()->set_id(peer);
  record.mutable_peer()->set_description(description);
  return record;
}

}  // namespace tensorbus::core
