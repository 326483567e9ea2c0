#include "client/src/files/shards.h"

#include <cstring>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/json_file.h"

namespace tensorbus::files {
namespace {

using base::invalid;

// Both are a file's, and so row-major.
bool are_equal(const Tensor& one, const Tensor& other) {
  return one.dtype() == other.dtype() && one.shape() == other.shape() &&
         (one.numel() == 0 ||
          std::memcmp(one.data<const void>(), other.data<const void>(), one.size_bytes()) == 0);
}

}  // namespace

Index read_index(const std::filesystem::path& path) {
  const nlohmann::json whole = read_json_file(path);
  const auto weight_map = whole.find("weight_map");
  if (weight_map == whole.end() || !weight_map->is_object() || weight_map->empty())
    throw invalid("the index {} has no weight_map", base::quote(path.native()));
  Index index{.folder = path.parent_path(), .tensors_by_shard = {}};
  for (const auto& [tensor, shard] : weight_map->items()) {
    const auto* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || name->empty())
      throw invalid("the index {} names no file for {}", base::quote(path.native()), base::quote(tensor));
    if (!stays_inside(*name))
      throw invalid("the index {} points outside its folder: {}", base::quote(path.native()),
                    base::quote(*name));
    index.tensors_by_shard[*name].insert(tensor);
  }
  return index;
}

Checkpoint read_shards(const Index& index) {
  std::set<std::string> listed;
  for (const auto& [name, tensors] : index.tensors_by_shard) listed.insert(tensors.begin(), tensors.end());
  Checkpoint whole;
  for (const auto& [name, expected] : index.tensors_by_shard) {
    Checkpoint shard = read_safetensors(index.folder / name);
    for (const std::string& key : expected) {
      if (shard.tensors.find(key) == nullptr)
        throw invalid("{} lacks the tensor {}, which the index puts there", base::quote(name),
                      base::quote(key));
    }
    for (const auto& [key, tensor] : shard.tensors) {
      const auto& text = std::get<std::string>(key.value);
      if (listed.contains(text) && !expected.contains(text)) continue;
      const Value* earlier = whole.tensors.find(key);
      if (earlier != nullptr && !are_equal(earlier->tensor(), tensor.tensor())) {
        throw invalid(
            "the tensor {} differs between {} and another shard, and the index does not say which counts",
            base::quote(text), base::quote(name));
      }
      whole.tensors.set(key, tensor);
    }
    whole.metadata.merge(shard.metadata);
  }
  return whole;
}

}  // namespace tensorbus::files
