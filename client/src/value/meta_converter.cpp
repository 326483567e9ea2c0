#include <pthread.h>

#include <unordered_map>

#include <tensorbus/meta.h>

#include "base/threads.h"
#include "client/src/link/lock.h"
#include "client/src/meta/storages.h"
#include "client/src/value/rebuild.h"

// Both storages of an entry point back at it, and remove it before they go. So under the lock, every pointer
// here is to a storage that lives, or whose destructor waits for the lock.
namespace tensorbus {
namespace detail {

struct Memo {
  struct Twin {
    StorageState* storage;
    // Set once the twin has been sent. A receiver may still have it, and a later twin must alias that one.
    SharedStorage kept{};
  };

  std::unordered_map<StorageState*, Twin> twins;
};

namespace {

// No other lock is taken under it, and no storage dies under it.
std::mutex memos_mutex;

// Ahead of the connections' handler, so that a fork takes this lock last.
[[gnu::constructor(101)]] void guard_memos_across_forks() {
  const auto unlock = [] { memos_mutex.unlock(); };
  pthread_atfork([] { memos_mutex.lock(); }, unlock, unlock);
}

// The result may be the twin's last reference, so it must outlast the lock.
SharedStorage remove(MemoEntry entry) {
  Memo::Twin twin = std::move(entry.memo->twins.extract(entry.real).mapped());
  for (StorageState* side : {entry.real, twin.storage}) std::erase(side->memo_entries, entry);
  return std::move(twin.kept);
}

void add(MemoEntry entry, StorageState& twin) {
  entry.memo->twins.emplace(entry.real, Memo::Twin{&twin});
  for (StorageState* side : {entry.real, &twin}) {
    side->was_in_a_memo = true;
    side->memo_entries.push_back(entry);
  }
}

}  // namespace

void keep_if_twin(StorageState& meta) {
  if (!meta.was_in_a_memo) return;
  const Lock lock(memos_mutex);
  for (const MemoEntry& entry : meta.memo_entries)
    entry.memo->twins.at(entry.real).kept = meta.shared_from_this();
}

void leave_memos(StorageState& storage) {
  std::vector<SharedStorage> twins;
  const Lock lock(memos_mutex);
  while (!storage.memo_entries.empty()) twins.push_back(remove(storage.memo_entries.back()));
}

}  // namespace detail

using detail::Access;

MetaConverter::MetaConverter() : memo_(std::make_unique<detail::Memo>()) {}

MetaConverter::~MetaConverter() {
  std::vector<detail::SharedStorage> twins;
  const detail::Lock lock(detail::memos_mutex);
  while (!memo_->twins.empty()) twins.push_back(detail::remove({memo_.get(), memo_->twins.begin()->first}));
}

Storage MetaConverter::convert(const Storage& storage) {
  if (storage.kind() == StorageKind::meta) return storage;
  const detail::MemoEntry entry{memo_.get(), Access::state(storage).get()};
  detail::SharedStorage candidate = detail::new_meta(nullptr, storage.size_bytes());
  const detail::Lock lock(detail::memos_mutex);
  if (const auto known = memo_->twins.find(entry.real); known != memo_->twins.end()) {
    if (detail::SharedStorage alive = known->second.storage->weak_from_this().lock())
      return Access::storage(std::move(alive));
    detail::remove(entry);
  }
  detail::add(entry, *candidate);
  return Access::storage(std::move(candidate));
}

Tensor MetaConverter::convert(const Tensor& tensor) { return convert(Value(tensor)).tensor(); }

Value MetaConverter::convert(const Value& value) {
  return detail::with_storages(value, [this](const Storage& storage) { return convert(storage); });
}

std::size_t MetaConverter::size() const {
  const detail::Lock lock(detail::memos_mutex);
  return memo_->twins.size();
}

}  // namespace tensorbus
