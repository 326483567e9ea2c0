#pragma once

#include <functional>
#include <map>
#include <memory>
#include <variant>
#include <vector>

#include <tensorbus/error.h>

#include "base/checked_fd.h"
#include "client/src/cuda/segment.h"
#include "client/src/memory/mapping.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

using SharedMapping = std::shared_ptr<const Mapping>;
using SharedGpuSegment = std::shared_ptr<cuda::Segment>;
// One of the host's for which the address space had no room.
struct UnmappedSegment {
  base::CheckedFd file;
  proto::SegmentState state;
  Error reason;
};
// A segment as it is in this process, or the reason why it could not be mapped.
using SegmentMemory = std::variant<SharedMapping, SharedGpuSegment, std::shared_ptr<UnmappedSegment>, Error>;

// The segments that this process has from one broker. A storage keeps its own, so one may outlast its entry.
class SegmentTable {
 public:
  void add(proto::SegmentId id, SegmentMemory memory);
  // For one that the broker has sent. False if the broker has to send it again.
  bool receive(const wire::Segment& segment, base::Fd descriptor);
  // In the host's memory.
  [[nodiscard]] bool is_mapped(proto::SegmentId id) const;
  // It has come, but there was no room to map it.
  [[nodiscard]] bool is_unmapped(proto::SegmentId id) const;
  // Does nothing unless it is unmapped.
  void map_again(proto::SegmentId id);
  // While the result lives, the segment counts as used.
  [[nodiscard]] std::optional<SegmentMemory> keep(proto::SegmentId id) const;
  void remove(proto::SegmentId id) { segments_.erase(id); }

  // These three throw the reason if the segment could not be mapped, and ProtocolError if it does not fit.
  [[nodiscard]] const SharedMapping& mapping(proto::SegmentId id) const;
  [[nodiscard]] const SharedGpuSegment& gpu_segment(proto::SegmentId id) const;
  void check_contains(const proto::StorageSpec& storage) const;

  // As mapping(), for a storage that is to lie in it.
  const SharedMapping& use(proto::SegmentId id);
  void note_storage_dropped() { may_have_unused_ = !segments_.empty(); }
  // It stays mapped, since the broker reports punches only for a segment that is.
  void note_pinned(proto::SegmentId id);

  void tick() { ++now_; }
  [[nodiscard]] bool may_have_unused() const { return may_have_unused_; }
  // So many mappings have been added, or one has failed, that the unused ones should go at once.
  [[nodiscard]] bool is_crowded() const { return segments_.size() >= crowded_at_; }
  // Returns the host's segments in which no storage has lain for this many ticks, but for those that this
  // process owns. They count as forgotten in `round`, until the broker sends them again.
  std::vector<proto::SegmentId> forget_unused(std::uint32_t ticks, std::uint64_t round,
                                              const std::function<bool(proto::SegmentId)>& is_owned);
  // Removes those that were forgotten in this round or before, and have no storage.
  void remove_forgotten(std::uint64_t round);

  void on_owner_gone(proto::SegmentId id) const;
  void on_punched(const wire::Pieces& pieces) const;

 private:
  struct Entry {
    SegmentMemory memory;
    std::uint32_t used_at = 0;
    std::uint64_t forgotten_in = 0;
    bool is_pinned = false;

    [[nodiscard]] bool is_unused() const;
  };

  static constexpr std::size_t most_spare_mappings = 1024;

  // Null if there is no such segment, or it is of another sort.
  template <typename Sort>
  [[nodiscard]] const Sort* find(proto::SegmentId id) const;
  template <typename Sort>
  [[nodiscard]] const Sort& at(proto::SegmentId id) const;

  std::map<proto::SegmentId, Entry> segments_;
  std::uint32_t now_ = 0;
  std::size_t crowded_at_ = most_spare_mappings;
  bool may_have_unused_ = false;
};

}  // namespace tensorbus::detail
