#include "daemon/core/named_holds.h"

#include <algorithm>

namespace tensorbus::core {

void NamedHolds::add(const Bundle& bundle) {
  for (const Hold& storage : bundle.holds) ++counts_[storage.get()].added;
}

bool NamedHolds::is_in_use(const Bundle& bundle) const {
  return std::ranges::any_of(bundle.holds, [this](const Hold& storage) {
    return storage.use_count() > counts_.at(storage.get()).added;
  });
}

// A sealed segment is freed whole, with its last storage.
std::uint64_t NamedHolds::take_out(const Bundle& bundle, DeviceId device) {
  std::uint64_t freed = 0;
  for (const Hold& storage : bundle.holds) {
    Count& count = counts_.at(storage.get());
    const Segment* const segment = storage->segment();
    if (++count.taken_out < count.added || segment == nullptr || storage->spec().device != device) continue;
    vacated_bytes_[segment] += storage->spec().bytes;
    if (vacated_bytes_[segment] == segment->occupied_bytes()) freed += segment->reserved_bytes();
  }
  return freed;
}

}  // namespace tensorbus::core
