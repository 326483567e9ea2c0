#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include <tensorbus/error.h>
#include <tensorbus/limits.h>
#include <tensorbus/tensor.h>

// Values are written as literals, so their constructors convert.
// NOLINTBEGIN(google-explicit-constructor)
namespace tensorbus {

namespace detail {

template <typename T>
concept Integer = std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= sizeof(std::int64_t);

template <Integer T>
std::int64_t to_int64(T number) {
  if constexpr (std::unsigned_integral<T> && sizeof(T) == sizeof(std::int64_t)) {
    if (number > static_cast<T>(std::numeric_limits<std::int64_t>::max())) {
      throw Error(ErrorCode::invalid_argument,
                  std::to_string(number) + " does not fit a signed 64-bit integer");
    }
  }
  return static_cast<std::int64_t>(number);
}

}  // namespace detail

class Value;

/// A dict's key: UTF-8 text or an integer.
struct Key {
  Key(std::string text) : value(std::move(text)) {}
  Key(std::string_view text) : value(std::string(text)) {}
  Key(const char* text) : value(std::string(text)) {}
  template <detail::Integer T>
  Key(T number) : value(detail::to_int64(number)) {}

  bool operator==(const Key&) const = default;

  std::variant<std::string, std::int64_t> value;
};

/// Keeps its keys in the order in which they were first set. Look-up takes constant time.
class TENSORBUS_API Dict {
 public:
  using Item = std::pair<Key, Value>;

  Dict();
  Dict(std::initializer_list<Item> items);

  /// Adds the key, or replaces its value.
  void set(Key key, Value value);
  /// Null if there is no such key.
  [[nodiscard]] const Value* find(const Key& key) const;
  /// Throws not_found.
  [[nodiscard]] const Value& at(const Key& key) const;

  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] const Item* begin() const;
  [[nodiscard]] const Item* end() const;

 private:
  [[nodiscard]] std::size_t position_of(const Key& key) const;

  std::vector<Item> items_;
  std::unordered_multimap<std::size_t, std::size_t> positions_by_hash_;  // Empty while the dict is small.
};

using Bytes = std::vector<std::byte>;
using List = std::vector<Value>;

struct Tuple {
  List items;
};

/// Fields under a tag that says what they make up, such as a sparse tensor.
struct Composite {
  std::string tag;
  Dict fields;
};

/// What travels on the bus: a tree with tensors among its leaves. Copying one copies no tensor's bytes.
/// Strings must be UTF-8; anything else goes in Bytes. Not thread-safe while it is being changed.
class TENSORBUS_API Value {
 public:
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    real,
    string,
    bytes,
    tensor,
    storage,
    list,
    tuple,
    dict,
    composite,
  };

  Value() = default;
  template <std::same_as<bool> T>
  Value(T truth) : content_(truth) {}
  template <detail::Integer T>
  Value(T number) : content_(detail::to_int64(number)) {}
  Value(double number) : content_(number) {}
  Value(std::string text) : content_(std::move(text)) {}
  Value(std::string_view text) : content_(std::string(text)) {}
  Value(const char* text) : content_(std::string(text)) {}
  Value(std::nullptr_t) {}
  Value(Bytes bytes) : content_(std::move(bytes)) {}
  Value(Tensor tensor) : content_(std::move(tensor)) {}
  Value(Storage storage) : content_(std::move(storage)) {}
  Value(List list) : content_(std::move(list)) {}
  Value(Tuple tuple) : content_(std::move(tuple)) {}
  Value(Dict dict) : content_(std::move(dict)) {}
  Value(Composite composite) : content_(std::move(composite)) {}

  [[nodiscard]] Kind kind() const { return static_cast<Kind>(content_.index()); }

  /// Each throws invalid_argument if the value is of another kind. References last as long as the value.
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] const Bytes& bytes() const;
  [[nodiscard]] const Tensor& tensor() const;
  [[nodiscard]] const Storage& storage() const;
  [[nodiscard]] const List& list() const;
  [[nodiscard]] const Tuple& tuple() const;
  [[nodiscard]] const Dict& dict() const;
  [[nodiscard]] const Composite& composite() const;

  /// An item of a dict or a composite by its key, or of a list or a tuple by its index. Throws not_found.
  [[nodiscard]] const Value& at(const Key& key) const;

 private:
  template <Kind Wanted>
  const auto& get() const;

  std::variant<std::monostate, bool, std::int64_t, double, std::string, Bytes, Tensor, Storage, List, Tuple,
               Dict, Composite>
      content_;
};

/// "tensor", "dict" and so on.
TENSORBUS_API std::string_view to_string(Value::Kind kind);

}  // namespace tensorbus
// NOLINTEND(google-explicit-constructor)
