// The client's StorageTable and Releases, against a broker that only counts.
#include <map>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "client/src/memory/storage_table.h"
#include "proto/bundle.h"

namespace tensorbus::testing {
namespace {

using detail::StorageTable;
using proto::StorageId;
using proto::StorageSpec;

// RapidCheck cannot print a pointer to void, as it would for a plain comparison.
bool is_same(const auto& left, const auto& right) { return left == right; }

class HoldsModel {
 public:
  void apply(std::uint8_t action, std::size_t number) {
    static constexpr std::array actions{&HoldsModel::create,  &HoldsModel::send,  &HoldsModel::receive,
                                        &HoldsModel::receive, &HoldsModel::drop,  &HoldsModel::drop,
                                        &HoldsModel::report,  &HoldsModel::flush, &HoldsModel::fork};
    (this->*actions.at(action % actions.size()))(number);
    for (const auto& [id, object] : alive_) {
      RC_ASSERT(is_same(table_.find(id), object));
      RC_ASSERT(unsent_.contains(id) || brokers_holds_.contains(id));
    }
  }

  void end_everything() {
    while (!alive_.empty()) drop(0);
    while (!unreported_.empty()) report(0);
    flush(0);
    RC_ASSERT(brokers_holds_.empty() && unsent_.empty());
    for (const auto& [id, spec] : specs_) RC_ASSERT(is_same(table_.find(id), nullptr));
  }

 private:
  static auto& nth(auto& container, std::size_t number) {
    return *std::next(container.begin(), static_cast<std::ptrdiff_t>(number % container.size()));
  }

  void obtain(const StorageSpec& spec, std::uint64_t holds) {
    const StorageTable::Object object = table_.obtain(spec, holds, [] { return std::make_shared<int>(); });
    RC_ASSERT(is_same(alive_.try_emplace(spec.id, object).first->second, object));
  }

  void create(std::size_t number) {
    StorageSpec spec{table_.mint_id(), static_cast<StorageKind>(number % 3)};
    if (spec.kind == StorageKind::cuda) spec.device = {1, 1};
    RC_ASSERT(specs_.emplace(spec.id, spec).second);
    unsent_.insert(spec.id);
    obtain(spec, 0);
  }

  void register_at_broker(StorageId id) {
    unsent_.erase(id);
    brokers_holds_.try_emplace(id, 1);
  }

  void send(std::size_t number) {
    if (alive_.empty()) return;
    const StorageId id = nth(alive_, number).first;
    table_.note_sent(specs_.at(id));
    flush(0);
    register_at_broker(id);
  }

  // Its release may still be waiting to go, or its death to be reported.
  void receive(std::size_t number) {
    if (specs_.empty()) return;
    const StorageSpec& spec = nth(specs_, number).second;
    if (unsent_.contains(spec.id)) return;
    ++brokers_holds_[spec.id];
    obtain(spec, 1);
  }

  void drop(std::size_t number) {
    if (!alive_.empty()) unreported_.insert(alive_.extract(StorageId(nth(alive_, number).first)).key());
  }

  void report(std::size_t number) {
    if (unreported_.empty()) return;
    const StorageId id = unreported_.extract(unreported_.find(nth(unreported_, number))).value();
    const bool is_free_at_once = unsent_.erase(id) > 0;
    RC_ASSERT(table_.note_dropped(id).has_value() == is_free_at_once);
  }

  void flush(std::size_t /*number*/) {
    const wire::Release& release = releases_.request().release();
    for (int at = 0; at < release.count_size(); ++at) {
      const StorageId id{release.id_high(at), release.id_low(at)};
      RC_ASSERT(brokers_holds_[id] >= release.count(at));
      brokers_holds_[id] -= release.count(at);
      if (brokers_holds_[id] == 0) brokers_holds_.erase(id);
    }
    releases_.clear();
  }

  // The history goes on in the child. Another thread may drop a storage after the parent has listed it.
  void fork(std::size_t number) {
    brokers_holds_.clear();
    table_.send_inherited([&](const std::string& table) {
      for (const StorageSpec& spec : proto::read_storages(table)) register_at_broker(spec.id);
    });
    if (number % 2 == 0) drop(number / 2);
    std::set<StorageTable::Object> on_gpus;
    std::erase_if(alive_, [&](const auto& entry) {
      return specs_.at(entry.first).kind == StorageKind::cuda && on_gpus.insert(entry.second).second;
    });
    const std::vector<StorageTable::Object> left_behind = table_.after_fork_in_child();
    RC_ASSERT(is_same(std::set(left_behind.begin(), left_behind.end()), on_gpus));
    unreported_.clear();
    unsent_.clear();
  }

  detail::Releases releases_;
  StorageTable table_{releases_};

  std::map<StorageId, StorageSpec> specs_;
  std::map<StorageId, StorageTable::Object> alive_;
  std::multiset<StorageId> unreported_;
  std::set<StorageId> unsent_;
  std::map<StorageId, std::uint64_t> brokers_holds_;
};

using HoldsHistory = std::vector<std::pair<std::uint8_t, std::uint8_t>>;

RC_GTEST_PROP(ClientHolds, OnAnyHistoryALiveStorageIsHeldAndInTheEndNoneIs, (const HoldsHistory& history)) {
  HoldsModel model;
  for (const auto& [action, number] : history) model.apply(action, number);
  model.end_everything();
}

}  // namespace
}  // namespace tensorbus::testing
