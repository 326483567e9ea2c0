#include "daemon/server/handlers.h"
#include "proto/bundle.h"
#include "proto/errors.h"

namespace tensorbus::server {

using proto::ProtocolError;
using proto::SegmentState;

core::SharedBundle admit(const Context& context, wire::Bundle& bundle) {
  if (bundle.storages().size() + bundle.nodes().size() + bundle.metadata().size() > proto::max_bundle_bytes) {
    throw ProtocolError("a value is too large");
  }
  const std::vector<proto::StorageSpec> storages = proto::read_storages(bundle.storages());
  proto::check_tree(bundle.nodes(), storages);
  return std::make_shared<core::Bundle>(core::Bundle{
      context.registry().storages().admit(context.call.peer, storages), std::move(*bundle.mutable_storages()),
      std::move(*bundle.mutable_nodes()), bundle.metadata()});
}

void add_segment(const Context& context, const wire::AddSegment& segment) {
  if (!context.descriptor) {
    throw proto::error(ErrorCode::unavailable,
                       "the broker got no file descriptor with a new segment. If it has run out of them, "
                       "raise its limit on open files.");
  }
  const SegmentState state = segment.staged() ? SegmentState::staged : SegmentState::writable;
  const std::uint64_t bytes = proto::check_segment_file(*context.descriptor, state);
  context.answer(context.registry().segments().add(context.call.peer, {context.descriptor, bytes, state}));
}

void reserve(const Context& context, const wire::Pieces& pieces) {
  context.registry().segments().reserve(context.call, pieces.segment(), {pieces.first(), pieces.count()},
                                        context.now);
}

void surrender(const Context& context, const wire::Pieces& pieces) {
  const auto& segment = context.registry().segments().owned(context.call.peer, pieces.segment());
  segment->surrender({pieces.first(), pieces.count()});
}

void seal(const Context& context, const wire::Seal& seal) {
  core::Registry& registry = context.registry();
  core::Segment& segment = *registry.segments().owned(context.call.peer, seal.segment());
  proto::check_segment_file(*segment.file().descriptor, SegmentState::sealed);
  segment.mark_sealed();
  registry.storages().admit(context.call.peer, proto::read_storages(seal.storages()));
  registry.segments().disown(context.call.peer, seal.segment());
  context.answer();
}

void release(const Context& context, const wire::Release& release) {
  if (release.id_high_size() != release.count_size() || release.id_low_size() != release.count_size()) {
    throw ProtocolError("the lists of a release differ in length");
  }
  for (int at = 0; at < release.count_size(); ++at) {
    context.registry().storages().release(context.call.peer, {release.id_high(at), release.id_low(at)},
                                          release.count(at));
  }
}

}  // namespace tensorbus::server
