#include "client/src/cuda/pins.h"

#include <sys/mman.h>

#include <map>

#include "base/system_limits.h"
#include "client/src/cuda/finisher.h"
#include "proto/limits.h"

namespace tensorbus::cuda {
namespace {

using Lock = std::unique_lock<std::mutex>;

class Pins {
 public:
  void add(Gpu& gpu, Bytes pages) {
    const Lock only_caller(driver_mutex_);
    if (has(pages)) return;
    const Gpu::Current current(gpu);
    check(driver().pin(pages.data(), pages.size(), api::register_portable), "page-lock shared memory");
    // A driver may keep locked memory out of forked children, which must be able to use these tensors.
    madvise(pages.data(), pages.size(), MADV_DOFORK);
    const Lock lock(mutex_);
    by_end_.emplace(end_of(pages), Pin{pages.data(), &gpu});
  }

  bool has(Bytes pages) {
    const Lock lock(mutex_);
    const auto found = by_end_.find(end_of(pages));
    return found != by_end_.end() && found->second.begin == pages.data() && !found->second.expired;
  }

  // Returns whether any pin touches the bytes.
  bool expire(Bytes bytes) {
    const Lock lock(mutex_);
    const auto first = by_end_.upper_bound(bytes.data());
    auto next = first;
    for (; next != by_end_.end() && next->second.begin < end_of(bytes); ++next) next->second.expired = true;
    return next != first;
  }

  // A pin stays listed until the driver has let go of it, so that a second caller waits here too.
  void remove_expired() {
    const Lock only_caller(driver_mutex_);
    Lock lock(mutex_);
    for (auto next = by_end_.begin(); next != by_end_.end();) {
      const Pin pin = next->second;
      if (pin.expired) {
        lock.unlock();
        pin.gpu->try_calls([&](const api::Calls& calls) { calls.unpin(pin.begin); });
        lock.lock();
      }
      next = pin.expired ? by_end_.erase(next) : std::next(next);
    }
  }

 private:
  struct Pin {
    std::byte* begin;
    Gpu* gpu;
    bool expired = false;
  };

  static std::byte* end_of(Bytes bytes) { return bytes.data() + bytes.size(); }

  std::mutex driver_mutex_;  // Held to add or remove a pin, and taken before the other.
  std::mutex mutex_;         // Never held over a call of the driver.
  std::map<std::byte*, Pin> by_end_;
};

// Never destroyed, because tensors in static objects may outlive anything that is.
Pins& pins() {
  static auto* const only = new Pins;
  return *only;
}

Bytes pages_of(Bytes storage) {
  return {storage.data(), proto::round_up(storage.size(), base::page_bytes())};
}

}  // namespace

bool can_pin(Bytes storage) {
  return storage.size() >= base::page_bytes() && api::to_pointer(storage.data()) % base::page_bytes() == 0;
}

void pin(Gpu& gpu, Bytes storage) { pins().add(gpu, pages_of(storage)); }

bool settle_pins(Bytes storage) {
  if (!is_started()) return false;
  if (can_pin(storage) && pins().has(pages_of(storage))) return true;
  if (pins().expire(storage)) pins().remove_expired();
  return false;
}

void expire_pins(Bytes gone, std::shared_ptr<const void> mapping) {
  if (is_started() && pins().expire(gone))
    in_background([kept = std::move(mapping)] { pins().remove_expired(); });
}

}  // namespace tensorbus::cuda
