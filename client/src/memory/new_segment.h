#pragma once

#include <span>
#include <vector>

#include "client/src/memory/memory.h"

namespace tensorbus::detail {

void reserve_pieces(Link& link, proto::SegmentId segment, proto::Pieces pieces,
                    Calls::ReplyHandler undo = nullptr) REQUIRES(connection_lock);

// A segment that the broker has been told of. Unless it is kept, it is given up again. It must be made and
// destroyed under the lock.
class NewSegment {
 public:
  explicit NewSegment(Memory& memory) REQUIRES(connection_lock);
  NewSegment(const NewSegment&) = delete;
  NewSegment& operator=(const NewSegment&) = delete;
  ~NewSegment() REQUIRES(connection_lock);

  // Adds a memfd.
  void create(std::uint64_t bytes, proto::SegmentState state, proto::Pieces reserved)
      REQUIRES(connection_lock);
  // Adds whatever the request asks for.
  wire::Reply add(wire::Request& request, base::SharedFd descriptor = nullptr) REQUIRES(connection_lock);
  void attach(base::Fd descriptor) REQUIRES(connection_lock);

  void keep(SegmentMemory mapped) REQUIRES(connection_lock);
  // Registers all its storages, and keeps it.
  std::vector<SharedStorage> seal(std::span<const proto::StorageSpec> specs, SegmentMemory mapped)
      REQUIRES(connection_lock);

  [[nodiscard]] proto::SegmentId id() const { return id_; }
  [[nodiscard]] const base::Fd& file() const { return *file_; }

 private:
  Memory& memory_;
  std::shared_ptr<base::Fd> file_ = std::make_shared<base::Fd>();
  proto::SegmentId id_ = proto::no_segment;
  bool kept_ = false;
};

}  // namespace tensorbus::detail
