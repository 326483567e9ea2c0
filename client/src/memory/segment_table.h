#pragma once

#include <map>
#include <memory>
#include <set>
#include <variant>

#include <tensorbus/error.h>

#include "client/src/cuda/segment.h"
#include "client/src/memory/mapping.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

using SharedMapping = std::shared_ptr<const Mapping>;
using SharedGpuSegment = std::shared_ptr<cuda::Segment>;
// A segment as it is in this process, or the reason why it could not be mapped.
using SegmentMemory = std::variant<SharedMapping, SharedGpuSegment, Error>;

// The segments that this process has from one broker. A storage keeps its own, so one may outlast its entry.
class SegmentTable {
 public:
  void add(proto::SegmentId id, SegmentMemory memory);
  // For one that the broker has sent. False if it cannot be mapped.
  bool receive(const wire::Segment& segment, base::Fd descriptor);
  void remove(proto::SegmentId id) { segments_.erase(id); }
  // Removes the others, and those that could not be mapped. Returns those that are left.
  std::set<proto::SegmentId> keep_only(const std::set<proto::SegmentId>& ids);

  // These three throw the reason if the segment could not be mapped, and ProtocolError if it does not fit.
  [[nodiscard]] const SharedMapping& mapping(proto::SegmentId id) const;
  [[nodiscard]] const SharedGpuSegment& gpu_segment(proto::SegmentId id) const;
  void check_contains(const proto::StorageSpec& storage) const;

  void on_owner_gone(proto::SegmentId id) const;
  void on_punched(const wire::Pieces& pieces) const;

 private:
  // Null if there is no such segment, or it is of another sort.
  template <typename Sort>
  [[nodiscard]] const Sort* find(proto::SegmentId id) const;
  template <typename Sort>
  [[nodiscard]] const Sort& at(proto::SegmentId id) const;

  std::map<proto::SegmentId, SegmentMemory> segments_;
};

}  // namespace tensorbus::detail
