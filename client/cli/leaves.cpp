#include "client/cli/leaves.h"

namespace tensorbus::cli {
namespace {

// torch's note of each module's version, which is not one of the state dict's items.
bool is_state_dict_metadata(const Value& parent, const std::string& key) {
  return key == "_metadata" && parent.kind() == Value::Kind::composite &&
         parent.composite().tag == "python.state_dict";
}

void collect(const Value& value, const std::string& path, std::string_view separator,
             std::vector<Leaf>& leaves) {
  const Value::Kind kind = value.kind();
  const auto descend = [&](const std::string& step, const Value& item) {
    collect(item, path + std::string(separator) + step, ".", leaves);
  };
  if (kind == Value::Kind::list || kind == Value::Kind::tuple) {
    std::size_t index = 0;
    for (const Value& item : kind == Value::Kind::list ? value.list() : value.tuple().items) {
      descend(std::to_string(index++), item);
    }
  } else if (kind == Value::Kind::dict || kind == Value::Kind::composite) {
    for (const auto& [key, item] : kind == Value::Kind::dict ? value.dict() : value.composite().fields) {
      const auto* text = std::get_if<std::string>(&key.value);
      if (text != nullptr && is_state_dict_metadata(value, *text)) continue;
      descend(text != nullptr ? *text : std::to_string(std::get<std::int64_t>(key.value)), item);
    }
  } else {
    leaves.push_back({path, &value});
  }
}

}  // namespace

std::vector<Leaf> leaves_of(const Value& value) {
  std::vector<Leaf> leaves;
  collect(value, "", "", leaves);
  return leaves;
}

}  // namespace tensorbus::cli
