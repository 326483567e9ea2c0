#pragma once

#include <span>
#include <vector>

#include "client/src/session/connection.h"

namespace tensorbus::detail {

void reserve_pieces(Connection& connection, Lock& lock, proto::SegmentId segment, proto::Pieces pieces);

// A segment that the broker has been told of. Unless it is kept, it is given up again.
// The lock must be held for each use, and when this is destroyed.
class NewSegment {
 public:
  NewSegment(Connection& connection, Lock& lock);
  NewSegment(const NewSegment&) = delete;
  NewSegment& operator=(const NewSegment&) = delete;
  ~NewSegment();

  // Adds a memfd.
  void create(std::uint64_t bytes, proto::SegmentState state, proto::Pieces reserved);
  // Adds whatever the request asks for.
  wire::Reply add(wire::Request& request, base::SharedFd descriptor = nullptr);
  void reserve(proto::Pieces pieces) { reserve_pieces(connection_, lock_, id_, pieces); }
  void attach(base::Fd descriptor);

  void keep(Ledger::Memory memory);
  // Registers all its storages and keeps it. `storages` must outlive the lock.
  void seal(std::span<const proto::StorageSpec> specs, Ledger::Memory memory,
            std::vector<SharedStorage>& storages);

  [[nodiscard]] proto::SegmentId id() const { return id_; }
  [[nodiscard]] const base::Fd& file() const { return *file_; }

 private:
  // Throws Crash if the broker that knew the segment has gone.
  void call(wire::Request& request, base::SharedFd descriptor = nullptr);

  Connection& connection_;
  Lock& lock_;
  std::shared_ptr<base::Fd> file_ = std::make_shared<base::Fd>();
  std::uint64_t era_ = 0;
  proto::SegmentId id_ = proto::no_segment;
  bool kept_ = false;
};

}  // namespace tensorbus::detail
