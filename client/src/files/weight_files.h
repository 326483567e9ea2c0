#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

// Tells a model's weights from what else lies in one folder. docs/reference/files.md gives the rules.
namespace tensorbus::files {

// What a file is to its folder. Each role hides those after it, so that no side file stands in for the model.
enum class Role : std::uint8_t {
  model,
  variant,           // Of the model, such as fp16.
  foreign_model,     // In another format than safetensors.
  incomplete_model,  // An index with no shard, or shards with no index.
  adapter,
  foreign_adapter,
  other,
  incomplete_other,
  none,
};

struct WeightFiles {
  Role role = Role::none;
  // One for each checkpoint of that role: its single file, its index, or else its first shard.
  std::vector<std::filesystem::path> paths;
};

// Those of the first role that the folder has.
WeightFiles weight_files_in(const std::filesystem::path& folder);

// Whether its name says that it is one shard of several.
bool is_one_of_several_shards(const std::filesystem::path& file);

// In order, and without the hidden ones.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

}  // namespace tensorbus::files
