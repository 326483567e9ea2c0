#include "client/src/meta/storage_part.h"

#include <algorithm>

#include "base/fork_hooks.h"
#include "client/src/meta/twins.h"

namespace tensorbus::meta {
namespace {

using Proxy = std::pair<const void*, SharedStorage>;

std::mutex& proxies_mutex() { return base::mutex_of(base::ForkStage::meta_proxies); }

}  // namespace

StoragePart::~StoragePart() { leave_twin_tables(*this); }

SharedStorage StoragePart::proxy_at(const void* home) const {
  const std::lock_guard held(proxies_mutex());
  const auto found = std::ranges::find(proxies, home, &Proxy::first);
  return found == proxies.end() ? nullptr : found->second;
}

const detail::StorageState* StoragePart::first_proxy() const {
  const std::lock_guard held(proxies_mutex());
  return proxies.empty() ? nullptr : proxies.front().second.get();
}

SharedStorage StoragePart::add_proxy(const void* home, const SharedStorage& candidate) {
  const std::lock_guard held(proxies_mutex());
  const auto found = std::ranges::find(proxies, home, &Proxy::first);
  return found == proxies.end() ? proxies.emplace_back(home, candidate).second : found->second;
}

}  // namespace tensorbus::meta
