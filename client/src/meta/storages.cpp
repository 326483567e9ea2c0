#include "client/src/meta/storages.h"

#include <pthread.h>

#include <algorithm>

#include "client/src/memory/allocation.h"
#include "client/src/session/connection.h"

namespace tensorbus::detail {
namespace {

// It guards every storage's proxies. No other lock is taken under it.
std::mutex proxies_mutex;

// Ahead of the connections' handler, so that a fork takes this lock last.
[[gnu::constructor(101)]] void guard_proxies_across_forks() {
  const auto unlock = [] { proxies_mutex.unlock(); };
  pthread_atfork([] { proxies_mutex.lock(); }, unlock, unlock);
}

// To a broker that knows no growth, each size is another storage.
bool can_carry(const StorageState& storage, const Connection& connection, std::uint64_t bytes) {
  return storage.connection.get() == &connection &&
         (storage.spec.bytes >= bytes || connection.has_feature(proto::feature_meta));
}

SharedStorage proxy_of(StorageState& meta, Connection& connection, std::uint64_t bytes) {
  const auto find = [&] {
    const auto found = std::ranges::find_if(
        meta.proxies, [&](const SharedStorage& proxy) { return can_carry(*proxy, connection, bytes); });
    return found == meta.proxies.end() ? nullptr : *found;
  };
  if (const Lock lock(proxies_mutex); SharedStorage known = find()) return known;
  const SharedStorage candidate = new_meta(&connection, bytes);
  if (!meta.connection) candidate->original = meta.weak_from_this();
  const Lock lock(proxies_mutex);
  const SharedStorage of_another_thread = find();
  return of_another_thread ? of_another_thread : meta.proxies.emplace_back(candidate);
}

}  // namespace

SharedStorage new_meta(Connection* connection, std::uint64_t bytes) {
  if (connection != nullptr) return allocate(*connection, StorageKind::meta, bytes);
  return std::make_shared<StorageState>(proto::StorageSpec{{}, StorageKind::meta, bytes}, nullptr, false,
                                        nullptr);
}

SharedStorage meta_at(Connection& connection, StorageState& meta) {
  const std::uint64_t bytes = meta.bytes;
  if (can_carry(meta, connection, bytes)) return meta.shared_from_this();
  SharedStorage proxy = proxy_of(meta, connection, bytes);
  proxy->grow(bytes);
  return proxy;
}

SharedStorage original_of(const SharedStorage& arrived) {
  SharedStorage original = arrived->original.lock();
  if (!original) return arrived;
  original->grow(arrived->bytes);
  return original;
}

const StorageState* as_first_sent(const StorageState& storage) {
  if (storage.connection) return &storage;
  const Lock lock(proxies_mutex);
  return storage.proxies.empty() ? nullptr : storage.proxies.front().get();
}

}  // namespace tensorbus::detail
