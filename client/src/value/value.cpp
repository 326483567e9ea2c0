#include <tensorbus/value.h>

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus {
namespace {

// Up to this size a search is faster than an index.
constexpr std::size_t largest_unindexed_dict = 8;

std::size_t hash_of(const Key& key) { return std::hash<decltype(key.value)>()(key.value); }

Error no_item(Value::Kind kind, const Key& key) {
  const auto* text = std::get_if<std::string>(&key.value);
  return base::error(ErrorCode::not_found, "the {} has no item {}", to_string(kind),
                     text != nullptr ? base::quote(*text) : std::to_string(std::get<1>(key.value)));
}

}  // namespace

Dict::Dict() = default;

Dict::Dict(std::initializer_list<Item> items) {
  items_.reserve(items.size());
  for (const auto& [key, value] : items) set(key, value);
}

std::size_t Dict::position_of(const Key& key) const {
  if (positions_by_hash_.empty()) {
    return static_cast<std::size_t>(std::ranges::find(items_, key, &Item::first) - items_.begin());
  }
  for (auto [next, last] = positions_by_hash_.equal_range(hash_of(key)); next != last; ++next) {
    if (items_[next->second].first == key) return next->second;
  }
  return items_.size();
}

void Dict::set(Key key, Value value) {
  if (const std::size_t position = position_of(key); position < items_.size()) {
    items_[position].second = std::move(value);
    return;
  }
  items_.emplace_back(std::move(key), std::move(value));
  if (items_.size() <= largest_unindexed_dict) return;
  for (std::size_t position = positions_by_hash_.size(); position < items_.size(); ++position) {
    positions_by_hash_.emplace(hash_of(items_[position].first), position);
  }
}

const Value* Dict::find(const Key& key) const {
  const std::size_t position = position_of(key);
  return position < items_.size() ? &items_[position].second : nullptr;
}

const Value& Dict::at(const Key& key) const {
  const Value* found = find(key);
  if (found == nullptr) throw no_item(Value::Kind::dict, key);
  return *found;
}

std::size_t Dict::size() const { return items_.size(); }
const Dict::Item* Dict::begin() const { return items_.data(); }
const Dict::Item* Dict::end() const { return items_.data() + items_.size(); }

template <Value::Kind Wanted>
const auto& Value::get() const {
  const auto* content = std::get_if<static_cast<std::size_t>(Wanted)>(&content_);
  if (content == nullptr) {
    throw base::invalid("the value is of kind {}, not {}", to_string(kind()), to_string(Wanted));
  }
  return *content;
}

bool Value::boolean() const { return get<Kind::boolean>(); }
std::int64_t Value::integer() const { return get<Kind::integer>(); }
double Value::real() const { return get<Kind::real>(); }
const std::string& Value::string() const { return get<Kind::string>(); }
const Bytes& Value::bytes() const { return get<Kind::bytes>(); }
const Tensor& Value::tensor() const { return get<Kind::tensor>(); }
const Storage& Value::storage() const { return get<Kind::storage>(); }
const List& Value::list() const { return get<Kind::list>(); }
const Tuple& Value::tuple() const { return get<Kind::tuple>(); }
const Dict& Value::dict() const { return get<Kind::dict>(); }
const Composite& Value::composite() const { return get<Kind::composite>(); }

const Value& Value::at(const Key& key) const {
  if (kind() == Kind::dict) return dict().at(key);
  if (kind() == Kind::composite) return composite().fields.at(key);
  const auto* index = std::get_if<std::int64_t>(&key.value);
  if (index != nullptr && (kind() == Kind::list || kind() == Kind::tuple)) {
    const List& items = kind() == Kind::list ? list() : tuple().items;
    if (static_cast<std::size_t>(*index) < items.size()) return items[static_cast<std::size_t>(*index)];
  }
  throw no_item(kind(), key);
}

std::string_view to_string(Value::Kind kind) {
  constexpr std::array names{"none",   "boolean", "integer", "real",  "string", "bytes",
                             "tensor", "storage", "list",    "tuple", "dict",   "composite"};
  return names.at(static_cast<std::size_t>(kind));
}

}  // namespace tensorbus
