#include "client/src/memory/storage_table.h"

#include <algorithm>

#include "proto/bundle.h"

namespace tensorbus::detail {

bool StorageTable::agrees_with(const proto::StorageSpec& spec) const {
  const auto known = entries_.find(spec.id);
  if (known != entries_.end()) return known->second.spec.is_same_storage(spec);
  return spec.id.high != id_prefix_ || spec.id.low <= last_id_;
}

StorageTable::Object StorageTable::find(proto::StorageId id) const {
  const auto known = entries_.find(id);
  return known == entries_.end() ? nullptr : known->second.object.lock();
}

void StorageTable::note_sent(const proto::StorageSpec& spec) {
  Entry& entry = entries_.at(spec.id);
  entry.spec.bytes = std::max(entry.spec.bytes, spec.bytes);
  entry.holds = std::max<std::uint64_t>(entry.holds, 1);
}

std::optional<proto::StorageSpec> StorageTable::note_dropped(proto::StorageId id) {
  const auto found = entries_.find(id);
  if (--found->second.objects > 0) return std::nullopt;
  const Entry entry = std::move(entries_.extract(found).mapped());
  if (entry.holds == 0) return entry.spec;
  releases_.add(id, entry.holds);
  return std::nullopt;
}

void StorageTable::send_inherited(const std::function<void(std::string&)>& send) {
  constexpr std::size_t most_table_bytes = 1 << 20;
  std::string table;
  for (auto& [id, entry] : entries_) {
    if (!is_inherited(entry.spec)) continue;
    entry.holds = std::max<std::uint64_t>(entry.holds, 1);
    proto::append_storage(table, entry.spec);
    if (table.size() < most_table_bytes) continue;
    send(table);
    table.clear();
  }
  if (!table.empty()) send(table);
}

std::vector<StorageTable::Object> StorageTable::after_fork_in_child() {
  id_prefix_ = proto::random_word();
  releases_.clear();
  std::vector<Object> left_behind;
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = next->second;
    entry.holds = entry.objects = 1;
    Object object = entry.object.lock();
    const bool stays = is_inherited(entry.spec) && object;
    // Another thread of the parent was destroying the object. That thread is not here to report it.
    if (is_inherited(entry.spec) && !object) releases_.add(entry.spec.id, 1);
    if (!is_inherited(entry.spec) && object) left_behind.push_back(std::move(object));
    next = stays ? std::next(next) : entries_.erase(next);
  }
  return left_behind;
}

}  // namespace tensorbus::detail
