#include "client/src/value/rebuild.h"

#include <unordered_map>

namespace tensorbus::detail {
namespace {

class Rebuilder {
 public:
  Rebuilder(const StorageMap& replacement, bool keep_device)
      : replacement_(replacement), keep_device_(keep_device) {}

  Value rebuild(const Value& value) {
    switch (value.kind()) {
      case Value::Kind::tensor:
        return rebuild_tensor(value.tensor());
      case Value::Kind::storage:
        return replacement_(value.storage());
      case Value::Kind::list:
        return rebuild_items(value.list());
      case Value::Kind::tuple:
        return Tuple{rebuild_items(value.tuple().items)};
      case Value::Kind::dict:
        return rebuild_items(value.dict());
      case Value::Kind::composite:
        return Composite{value.composite().tag, rebuild_items(value.composite().fields)};
      default:
        return value;
    }
  }

 private:
  List rebuild_items(const List& items) {
    List rebuilt;
    rebuilt.reserve(items.size());
    for (const Value& item : items) rebuilt.push_back(rebuild(item));
    return rebuilt;
  }

  Dict rebuild_items(const Dict& items) {
    Dict rebuilt;
    for (const auto& [key, item] : items) rebuilt.set(key, rebuild(item));
    return rebuilt;
  }

  Tensor rebuild_tensor(const Tensor& view) {
    const Storage storage = replacement_(view.storage());
    if (storage == view.storage()) return view;
    const auto [moved, is_new] = moved_.try_emplace(view.identity(), storage, view.dtype(), view.shape(),
                                                    view.strides(), view.offset(), view.flags());
    if (is_new && keep_device_) moved->second = moved->second.standing_for(view.device());
    return moved->second;
  }

  const StorageMap& replacement_;
  bool keep_device_;
  std::unordered_map<const void*, Tensor> moved_;
};

void visit_items(const List& items, const StorageVisitor& visitor) {
  for (const Value& item : items) visit_storages(item, visitor);
}

void visit_items(const Dict& items, const StorageVisitor& visitor) {
  for (const auto& [key, item] : items) visit_storages(item, visitor);
}

}  // namespace

void visit_storages(const Value& value, const StorageVisitor& visitor) {
  switch (value.kind()) {
    case Value::Kind::tensor:
      return visitor(value.tensor().storage(), value.tensor().stands_for());
    case Value::Kind::storage:
      return visitor(value.storage(), std::nullopt);
    case Value::Kind::list:
      return visit_items(value.list(), visitor);
    case Value::Kind::tuple:
      return visit_items(value.tuple().items, visitor);
    case Value::Kind::dict:
      return visit_items(value.dict(), visitor);
    case Value::Kind::composite:
      return visit_items(value.composite().fields, visitor);
    default:
      return;
  }
}

Value with_storages(const Value& value, const StorageMap& replacement, bool keep_device) {
  return Rebuilder(replacement, keep_device).rebuild(value);
}

}  // namespace tensorbus::detail
