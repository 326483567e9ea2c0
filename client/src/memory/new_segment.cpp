#include "client/src/memory/new_segment.h"

#include "base/errors.h"
#include "base/text.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

void reserve_pieces(Link& link, proto::SegmentId segment, proto::Pieces pieces, Calls::ReplyHandler undo) {
  wire::Request request;
  request.mutable_reserve()->set_segment(segment);
  request.mutable_reserve()->set_first(pieces.first);
  request.mutable_reserve()->set_count(pieces.count);
  link.call(request, nullptr, {.undo = std::move(undo)});
}

NewSegment::NewSegment(Memory& memory) : memory_(memory) { memory_.unfinished_files.insert(file_.get()); }

NewSegment::~NewSegment() {
  memory_.unfinished_files.erase(file_.get());
  if (id_ != proto::no_segment && !kept_) memory_.disown(id_);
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
  reserve_pieces(memory_.link, id_, reserved);
}

wire::Reply NewSegment::add(wire::Request& request, base::SharedFd descriptor) {
  const auto disown = [&memory = memory_](const wire::Reply& late) REQUIRES(connection_lock) {
    if (!late.has_failure()) memory.disown(late.number());
  };
  wire::Reply reply = memory_.link.call(request, std::move(descriptor), {.undo = disown});
  id_ = reply.number();
  return reply;
}

void NewSegment::attach(base::Fd descriptor) {
  *file_ = std::move(descriptor);
  wire::Request request;
  request.set_attach(id_);
  memory_.link.call(request, file_);
}

void NewSegment::keep(SegmentMemory mapped) {
  memory_.segments.add(id_, std::move(mapped));
  kept_ = true;
}

std::vector<SharedStorage> NewSegment::seal(std::span<const proto::StorageSpec> specs, SegmentMemory mapped) {
  wire::Request request;
  request.mutable_seal()->set_segment(id_);
  for (const proto::StorageSpec& spec : specs)
    proto::append_storage(*request.mutable_seal()->mutable_storages(), spec);
  std::vector<SharedStorage> storages;
  storages.reserve(specs.size());
  // A seal gives up the segment, and holds its storages.
  const auto let_go = [&memory = memory_, id = id_, table = request.seal().storages()](wire::Reply& late)
                          REQUIRES(connection_lock) {
                            if (late.has_failure()) return memory.disown(id);
                            late.add_bundles()->set_storages(table);
                            memory.decline(late, 0);
                          };
  try {
    memory_.link.call(request, nullptr, {.undo = let_go});
  } catch (const Error& failure) {
    kept_ = failure.code() == ErrorCode::interrupted;
    throw;
  }
  keep(std::move(mapped));
  for (const proto::StorageSpec& spec : specs) storages.push_back(memory_.obtain(spec, 1));
  return storages;
}

}  // namespace tensorbus::detail
