#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <variant>

#include "client/src/cuda/segment.h"
#include "client/src/memory/mapping.h"
#include "client/src/value/state.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// The storages that this process has from one broker, the segments that they lie in, and the holds that it
// has yet to give back. It keeps no storage alive.
class Ledger {
 public:
  using Storages = std::unordered_map<proto::StorageId, StorageState*, proto::IdHash>;
  // A segment as it is here, or the reason why it is not.
  using Memory = std::variant<std::shared_ptr<const Mapping>, std::shared_ptr<cuda::Segment>, Error>;

  proto::StorageId mint_id() { return {id_prefix_, ++last_id_}; }

  // Throws unless the storage can be made here.
  void check_reachable(const proto::StorageSpec& spec) const;
  // The one object for this id, which is made if there is none. Keep it until the lock is released.
  SharedStorage obtain(const proto::StorageSpec& spec, Connection& connection);
  // Null if there is none. Keep it until the lock is released.
  [[nodiscard]] SharedStorage find(proto::StorageId id) const;
  void erase(const StorageState& storage);
  // Some may be dying: their destructors wait for the lock.
  [[nodiscard]] const Storages& storages() const { return storages_; }

  void release(const proto::StorageSpec& spec, std::uint64_t holds);
  // A request that gives back all released holds, or null.
  wire::Request* releases() { return releases_.release().count_size() > 0 ? &releases_ : nullptr; }
  [[nodiscard]] bool releases_are_urgent() const;
  void clear_releases();

  void add_segment(proto::SegmentId id, Memory memory);
  void remove_segment(proto::SegmentId id) { segments_.erase(id); }
  void remove_all_segments() { segments_.clear(); }
  // Drops the others, and those that could not be mapped.
  void keep_only_segments(const std::set<proto::SegmentId>& ids);
  [[nodiscard]] bool has_segment(proto::SegmentId id) const;
  // Throws the reason if the segment could not be mapped.
  [[nodiscard]] const std::shared_ptr<const Mapping>& mapping(proto::SegmentId id) const;
  // Null if there is no such segment, or it is of another sort.
  template <typename Sort>
  [[nodiscard]] Sort* find_segment(proto::SegmentId id) const {
    const auto found = segments_.find(id);
    const auto* memory =
        found == segments_.end() ? nullptr : std::get_if<std::shared_ptr<Sort>>(&found->second);
    return memory == nullptr ? nullptr : memory->get();
  }

  // In a forked child, which has one hold on each cpu and meta storage, and must not repeat its parent's ids.
  void start_anew();

 private:
  template <typename Sort>
  [[nodiscard]] const std::shared_ptr<Sort>& segment(proto::SegmentId id) const;

  std::uint64_t id_prefix_ = proto::random_word();
  std::uint64_t last_id_ = 0;
  Storages storages_;
  std::map<proto::SegmentId, Memory> segments_;
  wire::Request releases_;
  std::uint64_t released_bytes_ = 0;
};

}  // namespace tensorbus::detail
