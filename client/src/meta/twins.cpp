#include "client/src/meta/twins.h"

#include "base/fork_hooks.h"

// One mutex guards all tables. Both storages of an entry point back at it, and remove it before they go. So
// under the mutex, every pointer here is to a part that lives, or whose destructor waits for the mutex.
namespace tensorbus {
namespace {

std::mutex& twins_mutex() { return base::mutex_of(base::ForkStage::meta_twins); }

}  // namespace

void meta::keep_if_twin(StoragePart& meta) {
  const std::lock_guard held(twins_mutex());
  for (const StoragePart::TwinEntry& entry : meta.twin_entries) {
    detail::TwinTable::Twin& twin = entry.table->twins_.at(entry.real);
    twin.kept = twin.storage.lock();
  }
}

void meta::leave_twin_tables(StoragePart& storage) {
  std::vector<SharedStorage> kept;
  const std::lock_guard held(twins_mutex());
  while (!storage.twin_entries.empty()) {
    const StoragePart::TwinEntry entry = storage.twin_entries.back();
    kept.push_back(entry.table->remove(entry.real));
  }
}

namespace detail {

TwinTable::~TwinTable() {
  std::vector<meta::SharedStorage> kept;
  const std::lock_guard held(twins_mutex());
  while (!twins_.empty()) kept.push_back(remove(twins_.begin()->first));
}

meta::SharedStorage TwinTable::twin_of(meta::StoragePart& real, const meta::SharedStorage& candidate,
                                       meta::StoragePart& candidates_part) {
  const std::lock_guard held(twins_mutex());
  if (const auto known = twins_.find(&real); known != twins_.end()) {
    if (meta::SharedStorage alive = known->second.storage.lock()) return alive;
    remove(&real);
  }
  twins_.emplace(&real, Twin{&candidates_part, candidate});
  for (meta::StoragePart* side : {&real, &candidates_part}) side->twin_entries.push_back({this, &real});
  return candidate;
}

std::size_t TwinTable::size() const {
  const std::lock_guard held(twins_mutex());
  return twins_.size();
}

meta::SharedStorage TwinTable::remove(meta::StoragePart* real) {
  Twin twin = std::move(twins_.extract(real).mapped());
  for (meta::StoragePart* side : {real, twin.part})
    std::erase(side->twin_entries, meta::StoragePart::TwinEntry{this, real});
  return std::move(twin.kept);
}

}  // namespace detail
}  // namespace tensorbus
