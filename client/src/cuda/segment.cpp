#include "client/src/cuda/segment.h"

#include "base/errors.h"
#include "client/src/cuda/finisher.h"

namespace tensorbus::cuda {

Segment::~Segment() {
  if (kept_) in_background([doomed = std::move(kept_)] {});
}

std::byte* Segment::open(Mapped& use) {
  throw_if_owner_gone();
  const std::lock_guard held(mutex_);
  if (descriptor_) {
    kept_ = import_allocation(Gpu::with(facts_.device), descriptor_, facts_.bytes, facts_.readonly);
    descriptor_ = base::Fd();
  }
  if (!use) use = kept_ ? kept_ : opened_.lock();
  if (!use) opened_ = use = open_block(Gpu::with(facts_.device), ipc_handle_);
  return use.get();
}

void Segment::throw_if_owner_gone() const {
  if (!owner_gone_) return;
  throw base::error(ErrorCode::owner_gone,
                    "a tensor borrows memory on {} from a process that has gone. Memory that the bus "
                    "allocates, or copies to, outlives its creator.",
                    proto::describe_device(facts_.device));
}

}  // namespace tensorbus::cuda
