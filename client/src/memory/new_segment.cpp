#include "client/src/memory/new_segment.h"

#include "base/text.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

void reserve_pieces(Connection& connection, Lock& lock, proto::SegmentId segment, proto::Pieces pieces) {
  wire::Request request;
  request.mutable_reserve()->set_segment(segment);
  request.mutable_reserve()->set_first(pieces.first);
  request.mutable_reserve()->set_count(pieces.count);
  connection.call(lock, request);
}

NewSegment::NewSegment(Connection& connection, Lock& lock) : connection_(connection), lock_(lock) {
  connection_.unshared_files(lock_).insert(file_.get());
}

NewSegment::~NewSegment() {
  connection_.unshared_files(lock_).erase(file_.get());
  if (id_ != proto::no_segment && !kept_ && era_ == connection_.era()) connection_.disown(id_);
}

void NewSegment::create(std::uint64_t bytes, proto::SegmentState state, proto::Pieces reserved) {
  if (bytes > proto::max_segment_bytes) {
    throw base::error(ErrorCode::out_of_memory, "cannot allocate {}: no quota can be above {}",
                      base::describe_bytes(bytes), base::describe_bytes(proto::max_quota_bytes));
  }
  *file_ = proto::create_segment_file(bytes, state);
  wire::Request request;
  request.mutable_add_segment()->set_staged(state == proto::SegmentState::staged);
  add(request, file_);
  reserve(reserved);
}

wire::Reply NewSegment::add(wire::Request& request, base::SharedFd descriptor) {
  wire::Reply reply = connection_.call(lock_, request, {}, std::move(descriptor));
  id_ = reply.number();
  era_ = connection_.era();
  return reply;
}

void NewSegment::call(wire::Request& request, base::SharedFd descriptor) {
  if (era_ != connection_.era()) throw Crash();
  connection_.call(lock_, request, {}, std::move(descriptor));
}

void NewSegment::attach(base::Fd descriptor) {
  *file_ = std::move(descriptor);
  wire::Request request;
  request.set_attach(id_);
  call(request, file_);
}

void NewSegment::keep(Ledger::Memory memory) {
  connection_.ledger(lock_).add_segment(id_, std::move(memory));
  kept_ = true;
}

void NewSegment::seal(std::span<const proto::StorageSpec> specs, Ledger::Memory memory,
                      std::vector<SharedStorage>& storages) {
  wire::Request request;
  request.mutable_seal()->set_segment(id_);
  for (const proto::StorageSpec& spec : specs)
    proto::append_storage(*request.mutable_seal()->mutable_storages(), spec);
  storages.reserve(specs.size());
  call(request);
  keep(std::move(memory));
  for (const proto::StorageSpec& spec : specs) {
    storages.emplace_back(connection_.ledger(lock_).obtain(spec, connection_))->holds = 1;
  }
}

}  // namespace tensorbus::detail
