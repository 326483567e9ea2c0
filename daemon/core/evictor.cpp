#include "daemon/core/evictor.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/text.h"
#include "daemon/core/named_holds.h"

namespace tensorbus::core {
namespace {

std::uint64_t bytes_on(DeviceId device, const Bundle& bundle) {
  std::uint64_t bytes = 0;
  for (const Hold& storage : bundle.holds) {
    if (storage->spec().device == device) bytes += storage->spec().real_bytes();
  }
  return bytes;
}

}  // namespace

void evict_to_free(Names& names, DeviceId device, std::uint64_t bytes, Outbox& outbox) {
  const std::vector<Names::Info> evictable = names.evictable_by_last_use();
  NamedHolds holds;
  for (const Names::Info& name : evictable) holds.add(*name.stored->bundle);

  std::vector<const Names::Info*> chosen;
  std::uint64_t freed = 0;
  for (const Names::Info& name : evictable) {
    const Bundle& bundle = *name.stored->bundle;
    if (freed >= bytes || holds.is_in_use(bundle) || bytes_on(device, bundle) == 0) continue;
    freed += holds.take_out(bundle, device);
    chosen.push_back(&name);
  }
  if (freed < bytes) return;
  for (const Names::Info* name : chosen) {
    outbox.report_eviction(
        fmt::format("evicted the name {} of {}, which no process was using: the quota was {} short",
                    base::quote(name->name), base::describe_bytes(bytes_on(device, *name->stored->bundle)),
                    base::describe_bytes(bytes)));
    names.evict(name->name);
  }
}

}  // namespace tensorbus::core
