#include "client/src/memory/unchanged.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <unordered_set>

#include "client/src/cuda/segment.h"
#include "client/src/memory/mapping.h"
#include "client/src/value/rebuild.h"

namespace tensorbus::detail {
namespace {

// Any order will do. This one tells most weights apart by their sizes or their first bytes.
int order_of(std::span<const std::byte> left, std::span<const std::byte> right) {
  if (left.size() != right.size()) return left.size() < right.size() ? -1 : 1;
  return left.data() == right.data() ? 0 : std::memcmp(left.data(), right.data(), left.size());
}

// Host storages, to be found by their bytes. Each is given out once: two weights that are equal now, as zero
// biases are, must stay two storages.
class StoragesByBytes {
 public:
  explicit StoragesByBytes(std::vector<StorageState*> storages) {
    std::ranges::sort(storages, [](const StorageState* left, const StorageState* right) {
      return order_of(bytes_of(*left), bytes_of(*right)) < 0;
    });
    for (StorageState* storage : storages) {
      if (groups_.empty() || order_of(groups_.back().bytes, bytes_of(*storage)) != 0)
        groups_.push_back({bytes_of(*storage), {}});
      groups_.back().equals.push_back(storage);
    }
  }

  // The standard searches would read an equal storage twice, since they know only "less".
  StorageState* take(std::span<const std::byte> bytes) {
    for (std::span<Group> rest = groups_; !rest.empty();) {
      const std::size_t middle = rest.size() / 2;
      Group& group = rest[middle];
      const int order = order_of(bytes, group.bytes);
      if (order == 0) return group.taken < group.equals.size() ? group.equals[group.taken++] : nullptr;
      rest = order < 0 ? rest.first(middle) : rest.subspan(middle + 1);
    }
    return nullptr;
  }

 private:
  struct Group {
    std::span<const std::byte> bytes;
    std::vector<StorageState*> equals;
    std::size_t taken = 0;
  };

  static std::span<const std::byte> bytes_of(const StorageState& storage) {
    return {storage.data, storage.spec.bytes};
  }

  std::vector<Group> groups_;
};

std::uint64_t segment_bytes_of(const StorageState& storage) {
  const cuda::Segment* const on_gpu = storage.gpu_segment();
  return on_gpu != nullptr ? on_gpu->facts().bytes
                           : static_cast<const Mapping*>(storage.memory.get())->bytes();
}

}  // namespace

std::vector<SharedStorage> find_unchanged(const std::vector<StorageUse>& uses, const Value& previous,
                                          const StorageHome& home) {
  std::unordered_set<StorageState*> sealed;
  visit_storages(previous, [&](const Storage& storage, std::optional<Device> /*stands_for*/) {
    StorageState& state = *Access::state(storage);
    if (state.readonly && state.home.get() == &home && state.spec.bytes > 0) sealed.insert(&state);
  });
  // A sealed storage that is in both values cannot have changed. On a GPU there is no other way to tell.
  std::vector<SharedStorage> found(uses.size());
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (sealed.erase(uses[index].storage) > 0) found[index] = uses[index].storage->shared_from_this();
  }
  std::erase_if(sealed, [](const StorageState* storage) { return storage->spec.kind != StorageKind::cpu; });
  StoragesByBytes by_bytes({sealed.begin(), sealed.end()});
  std::map<proto::SegmentId, std::uint64_t> shared_bytes;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    const auto& [storage, extent, widest_item, first_tensor] = uses[index];
    if (!found[index] && storage->spec.kind == StorageKind::cpu && extent.bytes() > 0) {
      if (StorageState* equal = by_bytes.take({storage->data + extent.begin, extent.bytes()}))
        found[index] = equal->shared_from_this();
    }
    if (found[index]) shared_bytes[found[index]->spec.segment] += found[index]->spec.bytes;
  }
  for (SharedStorage& storage : found) {
    if (storage && 2 * shared_bytes[storage->spec.segment] < segment_bytes_of(*storage)) storage = nullptr;
  }
  return found;
}

}  // namespace tensorbus::detail
