#pragma once

#include <unordered_map>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// The holds that some names have. It tells whether anything else holds their storages, and how much quota
// would come back without them. It is good only until any hold changes.
class NamedHolds {
 public:
  void add(const Bundle& bundle);
  // Whether a process, a queue or anything else beside the added bundles holds one of this one's storages.
  [[nodiscard]] bool is_in_use(const Bundle& bundle) const;
  // Takes out a readonly bundle that is not in use, and returns the bytes of the device's quota that its end
  // would free, once those that were taken out before it had gone too.
  std::uint64_t take_out(const Bundle& bundle, DeviceId device);

 private:
  struct Count {
    std::int64_t added = 0;
    std::int64_t taken_out = 0;
  };

  std::unordered_map<const Storage*, Count> counts_;
  std::unordered_map<const Segment*, std::uint64_t> vacated_bytes_;
};

}  // namespace tensorbus::core
