#include "client/src/files/value_note.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include <boost/algorithm/hex.hpp>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "proto/limits.h"
#include "proto/names.h"

namespace tensorbus::files {
namespace {

using base::invalid;
using nlohmann::json;

constexpr int value_note_version = 1;
constexpr std::array<std::string_view, 3> framework_names{"none", "numpy", "torch"};

template <typename Range>
std::string to_hex(const Range& bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::string digits;
  boost::algorithm::hex_lower(text, std::back_inserter(digits));
  return digits;
}

// A name's tag and metadata may be any bytes.
json text_node(const std::string& text) {
  return base::is_utf8(text) ? json(text) : json{{"bytes", to_hex(text)}};
}

class NoteWriter {
 public:
  explicit NoteWriter(std::string bare_key) : bare_key_(std::move(bare_key)) {}

  // Nothing is the path of the whole value.
  using Path = std::optional<std::string>;

  json write(const Value& value, const Path& path) {
    switch (value.kind()) {
      case Value::Kind::none:
        break;
      case Value::Kind::boolean:
        return value.boolean();
      case Value::Kind::integer:
        return value.integer();
      case Value::Kind::real:
        if (std::isfinite(value.real())) return value.real();
        return {{"real", fmt::format("{:016x}", std::bit_cast<std::uint64_t>(value.real()))}};
      case Value::Kind::string:
        return value.string();
      case Value::Kind::bytes:
        return {{"bytes", to_hex(value.bytes())}};
      case Value::Kind::tensor:
        return write_tensor(value.tensor(), path);
      case Value::Kind::storage: {
        const auto size = static_cast<std::int64_t>(value.storage().size_bytes());
        return {{"storage", add(Tensor(value.storage(), DType::uint8, {size}, {1}), path)}};
      }
      case Value::Kind::list:
        return write_items(value.list(), path);
      case Value::Kind::tuple:
        return keyed("tuple", write_items(value.tuple().items, path));
      case Value::Kind::dict:
        return keyed("dict", write_items(value.dict(), path));
      case Value::Kind::composite: {
        json node = keyed("fields", write_items(value.composite().fields, path));
        node["composite"] = value.composite().tag;
        return node;
      }
    }
    return nullptr;
  }

  Dict take_tensors() { return std::move(tensors_); }

 private:
  // Braces would copy the items at every level.
  static json keyed(const char* key, json items) {
    json node;
    node[key] = std::move(items);
    return node;
  }

  static std::string below(const Path& path, const std::string& step) {
    return path ? *path + "." + step : step;
  }

  json write_items(const List& items, const Path& path) {
    json nodes = json::array();
    for (const Value& item : items) nodes.push_back(write(item, below(path, std::to_string(nodes.size()))));
    return nodes;
  }

  json write_items(const Dict& items, const Path& path) {
    json pairs = json::array();
    for (const auto& [key, item] : items) {
      json& pair = pairs.emplace_back(json::array());
      std::visit([&pair](const auto& leaf) { pair.push_back(leaf); }, key.value);
      const std::string step = pair[0].is_string() ? pair[0].get<std::string>() : pair[0].dump();
      pair.push_back(write(item, below(path, step)));
    }
    return pairs;
  }

  json write_tensor(const Tensor& tensor, const Path& path) {
    const std::string key = add(tensor, path);
    json node{{"tensor", key}};
    const auto [first, is_new] = first_keys_.try_emplace(tensor.identity(), key);
    if (!is_new) {
      node["same_as"] = first->second;
      return node;
    }
    const TensorFlags flags = tensor.flags();
    if (flags.framework != Framework::none)
      node["framework"] = framework_names.at(static_cast<std::size_t>(flags.framework));
    if (flags.parameter) node["parameter"] = true;
    if (flags.requires_grad) node["requires_grad"] = true;
    return node;
  }

  std::string add(const Tensor& tensor, const Path& path) {
    std::string key = path.value_or(bare_key_);
    if (tensors_.find(key) != nullptr) throw invalid("cannot save two tensors as {}", base::quote(key));
    tensors_.set(key, tensor);
    return key;
  }

  std::string bare_key_;
  Dict tensors_;
  std::unordered_map<const void*, std::string> first_keys_;  // By identity.
};

const std::string& text_in(const json& node) { return node.get_ref<const std::string&>(); }
const json::array_t& array_in(const json& node) { return node.get_ref<const json::array_t&>(); }

std::string from_hex(const json& digits) try {
  return boost::algorithm::unhex(text_in(digits));
} catch (const boost::algorithm::hex_decode_error&) {
  throw invalid("it has something else in place of hexadecimal digits");
}

std::string read_text_node(const json& node) {
  return node.is_string() ? text_in(node) : from_hex(node.at("bytes"));
}

std::int64_t read_int64(const json& node) {
  if (!node.is_number_integer() || (node.is_number_unsigned() && node.get<std::int64_t>() < 0))
    throw invalid("it has something else in place of a 64-bit integer");
  return node;
}

double read_real_bits(const json& digits) {
  std::string bytes = from_hex(digits);
  double real = 0;
  if (bytes.size() != sizeof real) throw invalid("it has a real of {} bytes", bytes.size());
  std::ranges::reverse(bytes);
  std::memcpy(&real, bytes.data(), sizeof real);
  return real;
}

// The note may be nested to any depth, and json copies and compares by recursion. So this does neither.
class NoteReader {
 public:
  NoteReader(const Dict& tensors, Device device) : tensors_(tensors), device_(device) {}

  Value read(const json& node, std::size_t depth) {
    count_node();
    if (depth > max_value_depth) throw invalid("it is nested more than {} deep", max_value_depth);
    if (node.is_null()) return {};
    if (node.is_boolean()) return node.get<bool>();
    if (node.is_number_integer()) return read_int64(node);
    if (node.is_number_float()) return node.get<double>();
    if (node.is_string()) return text_in(node);
    if (node.is_array()) return read_list(node, depth);
    if (node.contains("tensor")) return read_tensor(node);
    if (node.contains("dict")) return read_dict(node["dict"], depth);
    if (node.contains("tuple")) return Tuple{read_list(node["tuple"], depth)};
    if (node.contains("composite"))
      return Composite{text_in(node["composite"]), read_dict(node.at("fields"), depth)};
    if (node.contains("storage")) return take(text_in(node["storage"])).storage();
    if (node.contains("real")) return read_real_bits(node["real"]);
    if (!node.contains("bytes")) throw invalid("it has an item of no known kind");
    const std::string text = from_hex(node["bytes"]);
    const auto bytes = std::as_bytes(std::span(text));
    return Bytes(bytes.begin(), bytes.end());
  }

  void check_all_are_taken() const {
    for (const auto& [key, tensor] : tensors_) {
      const auto& text = std::get<std::string>(key.value);
      if (!taken_.contains(text)) throw invalid("it does not list the tensor {}", base::quote(text));
    }
  }

 private:
  void count_node() {
    if (++nodes_ > max_value_items) throw invalid("it has more than {} items and keys", max_value_items);
  }

  List read_list(const json& nodes, std::size_t depth) {
    List items;
    for (const json& node : array_in(nodes)) items.push_back(read(node, depth + 1));
    return items;
  }

  Dict read_dict(const json& pairs, std::size_t depth) {
    Dict items;
    for (const json& pair : array_in(pairs)) {
      count_node();
      if (array_in(pair).size() != 2) throw invalid("it has something else in place of a key and its value");
      Key key = pair[0].is_string() ? Key(text_in(pair[0])) : Key(read_int64(pair[0]));
      if (items.find(key) != nullptr) throw invalid("it has a key twice in one dict");
      items.set(std::move(key), read(pair[1], depth + 1));
    }
    return items;
  }

  Tensor read_tensor(const json& node) {
    const std::string& key = text_in(node["tensor"]);
    if (!node.contains("same_as")) {
      Tensor& tensor = take(key);
      return tensor = tensor.with_flags(read_flags(node));
    }
    const auto first = taken_.find(text_in(node["same_as"]));
    if (first == taken_.end()) throw invalid("it ties {} to no earlier tensor", base::quote(key));
    const Tensor tied = first->second;
    return take(key) = tied;
  }

  [[nodiscard]] TensorFlags read_flags(const json& node) const {
    TensorFlags flags{.requires_grad = node.value("requires_grad", false),
                      .parameter = node.value("parameter", false)};
    const std::string name = node.value("framework", "none");
    const auto* known = std::ranges::find(framework_names, name);
    if (known == framework_names.end()) throw invalid("it has the unknown framework {}", base::quote(name));
    flags.framework = static_cast<Framework>(known - framework_names.begin());
    if (flags.framework == Framework::numpy && device_ != Device::cpu()) flags.framework = Framework::none;
    return flags;
  }

  Tensor& take(const std::string& key) {
    const Value* tensor = tensors_.find(key);
    if (tensor == nullptr) throw invalid("there is no tensor {}", base::quote(key));
    const auto [place, is_new] = taken_.try_emplace(key, tensor->tensor());
    if (!is_new) throw invalid("it lists the tensor {} twice", base::quote(key));
    return place->second;
  }

  const Dict& tensors_;
  Device device_;
  std::unordered_map<std::string, Tensor> taken_;
  std::size_t nodes_ = 0;
};

}  // namespace

Flattened flatten(const NameContents& contents, const std::string& bare_key) {
  NoteWriter writer(bare_key);
  json note{{"version", value_note_version}, {"metadata", text_node(contents.metadata)}};
  if (contents.tag) note["tag"] = text_node(*contents.tag);
  note["value"] = writer.write(contents.value, std::nullopt);
  return {writer.take_tensors(), note.dump()};
}

NameContents unflatten(const Dict& tensors, const std::string& note, Device device) try {
  const json whole = json::parse(note);
  if (read_int64(whole.at("version")) != value_note_version) throw invalid("it is from a later release");
  NoteReader reader(tensors, device);
  NameContents contents{reader.read(whole.at("value"), 0), read_text_node(whole.at("metadata")),
                        std::nullopt};
  reader.check_all_are_taken();
  if (whole.contains("tag")) contents.tag = proto::checked_tag(read_text_node(whole["tag"]));
  return contents;
} catch (const json::exception& fault) {
  constexpr std::size_t most_quoted = 200;  // The parser repeats what it has read last, however long.
  throw invalid("it cannot be read: {}", base::quote(std::string_view(fault.what()).substr(0, most_quoted)));
}

}  // namespace tensorbus::files
