#include "client/src/files/model_folder.h"

#include <algorithm>
#include <set>

#include <boost/algorithm/string/trim.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/file_format.h"
#include "client/src/files/json_file.h"
#include "client/src/files/shards.h"
#include "client/src/files/weight_files.h"

namespace tensorbus::files {
namespace {

namespace fs = std::filesystem;
using base::invalid;
using nlohmann::json;
using Paths = std::vector<fs::path>;

// One on each line, with its format if that is not safetensors.
std::string listed(const Paths& paths) {
  std::string lines;
  for (const fs::path& path : paths) {
    lines += "\n  " + base::quote(path.native());
    const auto format = path.extension() == ".safetensors" ? std::nullopt : format_of_file(path);
    if (format) lines += fmt::format(" is {}. {}", format->name, format->advice);
  }
  return lines;
}

Paths subfolders_of(const fs::path& folder) {
  Paths entries = visible_entries(folder);
  std::erase_if(entries, [](const fs::path& entry) { return !is_directory(entry); });
  return entries;
}

bool is_cached_model(const fs::path& folder) {
  return is_directory(folder / "snapshots") &&
         (is_directory(folder / "refs") || canonical(folder).filename().native().starts_with("models--"));
}

fs::path snapshot_of(const fs::path& folder) {
  const Paths snapshots = subfolders_of(folder / "snapshots");
  const fs::path main = folder / "refs/main";
  if (exists(main)) {
    const std::string revision = boost::trim_copy(read_text_file(main));
    for (const fs::path& snapshot : snapshots) {
      if (snapshot.filename() == revision) return snapshot;
    }
    throw invalid("{} names the revision {}, which is not among the snapshots{}", base::quote(main.native()),
                  base::quote(revision), listed(snapshots));
  }
  if (snapshots.size() == 1) return snapshots.front();
  if (snapshots.empty()) throw invalid("{} has no snapshot", base::quote(folder.native()));
  throw invalid("{} has several snapshots, and no refs/main. Name one:{}", base::quote(folder.native()),
                listed(snapshots));
}

// The names in a diffusers model_index.json. Each component is [library, class], or [null, null] if left out.
std::set<std::string> pipeline_components(const json& listing) {
  std::set<std::string> names;
  for (const auto& [name, entry] : listing.items()) {
    if (!name.starts_with('_') && entry.is_array() && !entry.empty() && entry.front().is_string())
      names.insert(name);
  }
  return names;
}

// The paths in a sentence-transformers modules.json. An empty one is the folder itself.
std::set<std::string> module_paths(const json& listing) {
  std::set<std::string> names;
  for (const json& module : listing) {
    if (module.contains("path") && module["path"].is_string())
      names.insert(module["path"].get<std::string>());
  }
  return names;
}

// The folders of the components. Nothing if this is not the folder of a model in several components.
std::optional<std::set<fs::path>> components_of(const fs::path& folder) {
  const bool is_pipeline = exists(folder / "model_index.json");
  const fs::path listing = folder / (is_pipeline ? "model_index.json" : "modules.json");
  if (!exists(listing)) return std::nullopt;
  const auto names = (is_pipeline ? pipeline_components : module_paths)(read_json_file(listing));
  std::set<fs::path> components;
  for (const std::string& name : names) {
    if (!stays_inside(name))
      throw invalid("{} points outside its folder: {}", base::quote(listing.native()), base::quote(name));
    // diffusers looks at the top for a component that has no folder.
    const bool is_below = is_directory(folder / name) && !equivalent(folder / name, folder);
    components.insert(is_below ? folder / name : folder);
  }
  // A router's modules lie below it, and no listing names them. A listing that names nothing rules nothing
  // out.
  if (names.empty()) components.insert(folder);
  for (const fs::path& component : std::set(components)) {
    const bool may_route = component == folder ? names.empty() || exists(folder / "router_config.json")
                                               : weight_files_in(component).paths.empty();
    if (may_route) std::ranges::copy(subfolders_of(component), std::inserter(components, components.end()));
  }
  return components;
}

struct Choice {
  Role role;
  fs::path path;
};

std::vector<Choice> choices_in(const fs::path& folder) {
  const std::optional<std::set<fs::path>> components = components_of(folder);
  std::vector<Choice> choices;
  for (const fs::path& component : components.value_or(std::set{folder})) {
    const WeightFiles files = weight_files_in(component);
    // Pipelines come with such files at their top as a sample LoRA.
    if (components && component == folder && files.role >= Role::other) continue;
    for (const fs::path& path : files.paths) choices.push_back({files.role, path});
  }
  return choices;
}

Error nothing_to_load(const fs::path& folder) {
  Paths files = weight_files_in(folder).paths;
  if (!files.empty()) {
    return invalid("no component of {} has weights. To load one of its other files, name it:{}",
                   base::quote(folder.native()), listed(files));
  }
  files = visible_entries(folder);
  std::erase_if(files, [](const fs::path& file) { return !format_of_file(file); });
  return invalid("{} has no .safetensors file{}", base::quote(folder.native()), listed(files));
}

bool is_foreign(const Choice& choice) {
  return choice.role == Role::foreign_model || choice.role == Role::foreign_adapter;
}

}  // namespace

fs::path checkpoint_in(const fs::path& folder) {
  const fs::path model = is_cached_model(folder) ? snapshot_of(folder) : folder;
  const std::vector<Choice> choices = choices_in(model);
  if (choices.empty()) throw nothing_to_load(model);
  Paths paths(choices.size());
  std::ranges::transform(choices, paths.begin(), &Choice::path);
  if (std::ranges::all_of(choices, is_foreign)) {
    // An index does not show the format of its shards.
    std::set<fs::path> files(paths.begin(), paths.end());
    for (const fs::path& path : paths) {
      if (path.extension() != ".json") continue;
      const Index index = read_index(path);
      if (const fs::path shard = index.folder / index.tensors_by_shard.begin()->first; exists(shard))
        files.insert(shard);
    }
    throw invalid("the model in {} is there only in another format than safetensors:{}",
                  base::quote(model.native()), listed({files.begin(), files.end()}));
  }
  if (paths.size() > 1)
    throw invalid("{} has several checkpoints. Name one:{}", base::quote(model.native()), listed(paths));
  if (is_one_of_several_shards(paths.front())) {
    throw invalid("{} has the shard {}, and no .safetensors.index.json", base::quote(model.native()),
                  base::quote(paths.front().lexically_relative(model).native()));
  }
  return paths.front();
}

}  // namespace tensorbus::files
