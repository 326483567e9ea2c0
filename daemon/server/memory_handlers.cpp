#include <sys/socket.h>

#include "base/errors.h"
#include "daemon/server/handlers.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {
namespace {

using proto::ProtocolError;
using proto::SegmentState;

bool is_socket(const base::Fd& file) {
  int type = 0;
  socklen_t size = sizeof type;
  return getsockopt(file.get(), SOL_SOCKET, SO_TYPE, &type, &size) == 0;
}

}  // namespace

core::SharedBundle admit(const RequestContext& context, wire::Bundle& bundle) {
  if (bundle.storages().size() + bundle.nodes().size() + bundle.metadata().size() > max_value_bytes) {
    throw ProtocolError("a value is too large");
  }
  const std::vector<proto::StorageSpec> storages = proto::read_storages(bundle.storages());
  proto::check_tree(bundle.nodes(), storages);
  return std::make_shared<core::Bundle>(core::Bundle{
      context.registry().storages().admit(context.call.peer, storages), std::move(*bundle.mutable_storages()),
      std::move(*bundle.mutable_nodes()), bundle.metadata()});
}

void add_segment(const RequestContext& context, const wire::AddSegment& segment) {
  context.check_has_descriptor("a new segment");
  const SegmentState state = segment.staged() ? SegmentState::staged : SegmentState::writable;
  const std::uint64_t bytes = proto::check_segment_file(*context.descriptor, state);
  context.answer(context.registry().segments().add(context.call.peer, {context.descriptor, bytes, state}));
}

void add_device_segment(const RequestContext& context, const wire::AddDeviceSegment& segment) {
  core::SegmentFile file{nullptr, segment.bytes(), SegmentState::writable, proto::read_id(segment.device()),
                         segment.ipc_handle()};
  const bool is_borrowed = !file.ipc_handle.empty();
  if (file.device == proto::host || file.bytes == 0 ||
      std::max({file.bytes, segment.roomy_bytes(), segment.device_bytes()}) > proto::max_segment_bytes ||
      (is_borrowed && file.ipc_handle.size() != proto::ipc_handle_bytes)) {
    throw base::invalid("a GPU's segment needs a device, possible sizes, and a whole handle or none");
  }
  core::Segments& segments = context.registry().segments();
  const core::Quota& quota = segments.add_device(file.device, segment.device_bytes());
  if (!is_borrowed) {
    file.state = SegmentState::staged;
    if (segment.roomy_bytes() <= quota.room() / 2) file.bytes = std::max(file.bytes, segment.roomy_bytes());
  }
  wire::Event event;
  event.mutable_reply()->set_segment_bytes(file.bytes);
  event.mutable_reply()->set_number(segments.add(context.call.peer, std::move(file)));
  context.broker.events.reply(context.call, event);
}

// With no driver, the broker cannot tell what the descriptor is. It only keeps it and passes it on.
void attach(const RequestContext& context, proto::SegmentId segment) {
  context.check_has_descriptor("a new segment");
  // A client's own socket, kept open here, would hide its death.
  if (is_socket(*context.descriptor)) throw base::invalid("a socket is no GPU's memory");
  context.registry().segments().owned(context.call.peer, segment)->attach(context.descriptor);
  context.answer();
}

void reserve(const RequestContext& context, const wire::Pieces& pieces) {
  context.check_may_wait();
  context.registry().segments().reserve(context.call, pieces.segment(), {pieces.first(), pieces.count()},
                                        context.now);
}

void surrender(const RequestContext& context, const wire::Pieces& pieces) {
  const auto& segment = context.registry().segments().owned(context.call.peer, pieces.segment());
  segment->surrender(proto::read_pages(pieces));
}

void thin(const RequestContext& context, const wire::Thin& thin) {
  for (const wire::Pieces& run : thin.runs()) surrender(context, run);
  context.answer();
}

void seal(const RequestContext& context, const wire::Seal& seal) {
  core::Registry& registry = context.registry();
  core::Segment& segment = *registry.segments().owned(context.call.peer, seal.segment());
  if (!segment.file().descriptor) throw ProtocolError("a sealed segment has no descriptor");
  // Nothing can seal a GPU's memory. Clients map it for reading only.
  if (!segment.is_on_device()) proto::check_segment_file(*segment.file().descriptor, SegmentState::sealed);
  if (!segment.is_on_device() && segment.file().state != SegmentState::staged)
    throw ProtocolError("a segment is sealed twice");
  segment.mark_sealed();
  registry.storages().admit(context.call.peer, proto::read_storages(seal.storages()));
  registry.segments().disown(context.call.peer, seal.segment());
  context.answer();
}

void bind(const RequestContext& context, const wire::Bind& bind) {
  const std::vector<proto::StorageSpec> specs = proto::read_storages(bind.storages());
  core::Storages& storages = context.registry().storages();
  // The sender counts a hold on each storage from the moment that it has sent the call, and will release it.
  // So they are registered ahead of anything that could refuse the call.
  const std::vector<core::Hold> metas = storages.admit(context.call.peer, specs);
  const std::vector<core::Hold> offers =
      storages.admit(context.call.peer, proto::read_storages(bind.offers()));
  const auto high = proto::span_of(bind.device_high());
  const auto low = proto::span_of(bind.device_low());
  if (high.size() != specs.size() || low.size() != specs.size() ||
      (!offers.empty() && offers.size() != specs.size())) {
    throw ProtocolError("the lists of a binding differ in length");
  }
  if (offers.empty()) context.check_may_wait();
  std::vector<core::Bindings::Want> wants;
  wants.reserve(specs.size());
  for (std::size_t at = 0; at < specs.size(); ++at) {
    wants.push_back({metas[at], specs[at].bytes, {high[at], low[at]}, offers.empty() ? nullptr : offers[at]});
  }
  context.registry().bindings().bind(context.call, std::move(wants), context.now);
}

void release(const RequestContext& context, const wire::Release& release) {
  if (release.id_high_size() != release.count_size() || release.id_low_size() != release.count_size()) {
    throw ProtocolError("the lists of a release differ in length");
  }
  for (int at = 0; at < release.count_size(); ++at) {
    context.registry().storages().release(context.call.peer, {release.id_high(at), release.id_low(at)},
                                          release.count(at));
  }
}

}  // namespace tensorbus::server
