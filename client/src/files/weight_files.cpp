#include "client/src/files/weight_files.h"

#include <algorithm>
#include <map>
#include <optional>
#include <regex>
#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/json_file.h"
#include "client/src/files/shards.h"

namespace tensorbus::files {
namespace {

namespace fs = std::filesystem;

const std::regex& shard_mark() {
  static const std::regex mark(R"(-\d+-of-(\d+))");
  return mark;
}

// What the files of one checkpoint have in common.
struct CheckpointName {
  std::string stem;
  std::string variant;
  std::string format;

  auto operator<=>(const CheckpointName&) const = default;
};

// Releases of the libraries put the variant in different places: model.fp16.safetensors,
// model-00001-of-00002.fp16.safetensors, model.safetensors.index.fp16.json,
// model.safetensors.fp16.index.json.
std::optional<CheckpointName> checkpoint_name_of(const fs::path& file) {
  static const std::regex weights(R"(.+\.(safetensors|bin|h5|msgpack)((\.[^.]+)?\.index(\..+)?\.json)?)");
  static const std::regex suffix(R"(\.(safetensors|bin|h5|msgpack|index|json)(?=\.|$))");
  const std::string name = std::regex_replace(file.filename().native(), shard_mark(), "");
  std::smatch parts;
  if (!std::regex_match(name, parts, weights)) return std::nullopt;
  const std::string bare = std::regex_replace(name, suffix, "");
  const std::size_t dot = std::min(bare.find('.'), bare.size());
  return CheckpointName{bare.substr(0, dot), bare.substr(dot), parts[1]};
}

// Nothing if the index is damaged, which matters only if it is then chosen.
std::optional<std::set<fs::path>> shards_named_by(const fs::path& index) try {
  std::set<fs::path> shards;
  const Index read = read_index(index);
  for (const auto& [name, tensors] : read.tensors_by_shard)
    shards.insert((read.folder / name).lexically_normal());
  return shards;
} catch (const Error&) {
  return std::nullopt;
}

// A download of one variant often brings the indexes of all, and a second save can leave an index behind.
bool has_lost_its_shards(const fs::path& index) {
  const auto shards = shards_named_by(index);
  std::error_code unreadable;
  return shards &&
         std::ranges::none_of(*shards, [&](const fs::path& shard) { return exists(shard, unreadable); });
}

struct CheckpointFiles {
  std::vector<fs::path> singles;
  std::vector<fs::path> indexes;
  std::vector<fs::path> fragments;

  void add(const fs::path& file) {
    if (file.extension() == ".json") {
      (has_lost_its_shards(file) ? fragments : indexes).push_back(file);
    } else {
      (std::regex_search(file.filename().string(), shard_mark()) ? fragments : singles).push_back(file);
    }
  }
};

Role role_of(const CheckpointName& name, bool is_whole, bool has_adapter_config) {
  static const std::set<std::string> foreign_stems{"pytorch_model", "diffusion_pytorch_model", "tf_model",
                                                   "flax_model"};
  const bool is_adapter = name.stem == "adapter_model" && has_adapter_config;
  if (name.format != "safetensors") {
    if (foreign_stems.contains(name.stem)) return Role::foreign_model;
    return is_adapter ? Role::foreign_adapter : Role::none;
  }
  const bool is_standard = name.stem == "model" || name.stem == "diffusion_pytorch_model";
  if (is_standard || foreign_stems.contains(name.stem)) {
    if (!is_whole) return Role::incomplete_model;
    return is_standard && name.variant.empty() ? Role::model : Role::variant;
  }
  if (!is_whole) return Role::incomplete_other;
  return is_adapter ? Role::adapter : Role::other;
}

// transformers and peft take a single file before an index, and diffusers takes the index first.
std::vector<fs::path> preferred(const CheckpointName& name, CheckpointFiles files) {
  if (files.singles.empty() && files.indexes.empty()) return {files.fragments.front()};
  if (name.stem == "diffusion_pytorch_model" && !files.indexes.empty()) return files.indexes;
  if ((name.stem == "model" || name.stem == "adapter_model") && !files.singles.empty()) return files.singles;
  files.singles.insert(files.singles.end(), files.indexes.begin(), files.indexes.end());
  return files.singles;
}

// An index may name any file as a shard.
void drop_shards(std::vector<fs::path>& paths) {
  std::set<fs::path> shards;
  for (const fs::path& path : paths) {
    if (path.extension() == ".json") shards.merge(shards_named_by(path).value_or(std::set<fs::path>()));
  }
  std::erase_if(paths, [&](const fs::path& path) {
    return path.extension() != ".json" && shards.contains(path.lexically_normal());
  });
}

std::optional<fs::path> file_named_in_config(const fs::path& folder) {
  constexpr const char* field = "transformers_weights";
  const fs::path path = folder / "config.json";
  // Many a config has Python's Infinity, which is not JSON. So only one that must be is parsed.
  if (!is_regular_file(path) || read_text_file(path).find(field) == std::string::npos) return std::nullopt;
  const nlohmann::json config = read_json_file(path);
  const auto name = config.find(field);
  if (name == config.end() || name->is_null()) return std::nullopt;
  if (!name->is_string() || !stays_inside(*name))
    throw base::invalid("the {} of {} is not a file in its folder", field, base::quote(path.native()));
  return folder / name->get<std::string>();
}

}  // namespace

WeightFiles weight_files_in(const fs::path& folder) {
  if (const std::optional<fs::path> named = file_named_in_config(folder)) return {Role::model, {*named}};
  std::map<CheckpointName, CheckpointFiles> checkpoints;
  for (const fs::path& file : visible_entries(folder)) {
    const std::optional<CheckpointName> name = checkpoint_name_of(file);
    if (name && !is_directory(file)) checkpoints[*name].add(file);
  }
  const bool has_adapter_config = exists(folder / "adapter_config.json");
  WeightFiles best;
  for (const auto& [name, files] : checkpoints) {
    const Role role = role_of(name, !files.singles.empty() || !files.indexes.empty(), has_adapter_config);
    if (role < best.role) best = {role, {}};
    if (role != best.role || role == Role::none) continue;
    std::ranges::copy(preferred(name, files), std::back_inserter(best.paths));
  }
  drop_shards(best.paths);
  return best;
}

bool is_one_of_several_shards(const fs::path& file) {
  const std::string name = file.filename();
  std::smatch mark;
  return std::regex_search(name, mark, shard_mark()) && !std::regex_match(mark[1].str(), std::regex("0*1"));
}

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::error_code fault;
  std::vector<fs::path> entries(fs::directory_iterator(folder, fault), {});
  if (fault) throw base::system_failure(fmt::format("list {}", base::quote(folder.native())), fault.value());
  std::erase_if(entries, [](const fs::path& entry) { return entry.filename().native().starts_with('.'); });
  std::ranges::sort(entries);
  return entries;
}

}  // namespace tensorbus::files
