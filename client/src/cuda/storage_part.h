#pragma once

#include <atomic>
#include <memory>

#include "client/src/cuda/segment.h"

namespace tensorbus::cuda {

// What a storage needs if it lies on a GPU, or in host memory that is page-locked for one.
struct StoragePart {
  std::shared_ptr<Segment> segment;  // Null on the host. It is set before the storage is shared.
  Mapped use;                        // The storage's share in the segment's mapping. The segment guards it.
  // Work that is queued on a GPU may touch the bytes, so the holds must outlast that work.
  std::atomic<bool> is_used_by_device = false;
  // In a forked child, which has no hold on its parent's cuda storages.
  bool is_left_behind = false;
};

}  // namespace tensorbus::cuda
