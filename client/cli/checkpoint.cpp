#include <algorithm>
#include <fstream>
#include <set>

#include <nlohmann/json.hpp>

#include "client/cli/aliasing.h"
#include "client/cli/commands.h"
#include "client/cli/leaves.h"
#include "client/cli/safetensors.h"
#include "proto/errors.h"
#include "proto/text.h"

namespace tensorbus::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using proto::invalid;

// Only the name is checked. It may be a link to elsewhere, as every file in a Hugging Face cache is.
bool stays_inside(const std::string& shard) {
  const fs::path path = shard;
  return !shard.empty() && shard.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

// The names of the tensors that each shard must have.
std::map<std::string, std::set<std::string>> read_index(const fs::path& path) {
  std::ifstream file(path);
  if (!file) throw proto::file_failure("open", path);
  json index;
  try {
    index = json::parse(file);
  } catch (const json::exception& fault) {
    throw invalid("the index {} is not JSON in UTF-8: {}", proto::quote(path.native()),
                  proto::quote(fault.what()));
  }
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) {
    throw invalid("the index {} has no weight_map", proto::quote(path.native()));
  }
  std::map<std::string, std::set<std::string>> shards;
  for (const auto& [tensor, shard] : weight_map->items()) {
    if (!shard.is_string())
      throw invalid("the index {} names no file for {}", proto::quote(path.native()), proto::quote(tensor));
    const auto& name = shard.get_ref<const std::string&>();
    if (!stays_inside(name))
      throw invalid("the index {} points outside its folder: {}", proto::quote(path.native()),
                    proto::quote(name));
    shards[name].insert(tensor);
  }
  return shards;
}

Checkpoint read_shards(const fs::path& index) {
  Checkpoint whole;
  for (auto& [name, expected] : read_index(index)) {
    Checkpoint shard = read_safetensors(index.parent_path() / name);
    for (const auto& [key, tensor] : shard.tensors) {
      const auto& tensor_name = std::get<std::string>(key.value);
      if (expected.erase(tensor_name) == 0) {
        throw invalid("{} has the tensor {}, and the index does not put it there", proto::quote(name),
                      proto::quote(tensor_name));
      }
      whole.tensors.set(key, tensor);
    }
    if (!expected.empty())
      throw invalid("{} lacks the tensor {}, which the index puts there", proto::quote(name),
                    proto::quote(*expected.begin()));
    whole.metadata.merge(shard.metadata);
  }
  return whole;
}

// The index or the file that a folder stands for.
fs::path checkpoint_in(const fs::path& folder) {
  for (const std::string suffix : {".safetensors.index.json", ".safetensors"}) {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (name.ends_with(suffix) && !name.starts_with('.')) names.insert(name);
    }
    if (names.contains("model" + suffix)) return folder / ("model" + suffix);
    if (names.empty()) continue;
    const std::string& first = *names.begin();
    if (first.find("-of-0") != std::string::npos) {
      throw invalid("{} has the shard {}, and no .safetensors.index.json", proto::quote(folder.native()),
                    proto::quote(first));
    }
    if (names.size() == 1) return folder / first;
    throw invalid("{} has several checkpoints, such as {} and {}. Name one.", proto::quote(folder.native()),
                  proto::quote(first), proto::quote(*names.rbegin()));
  }
  throw invalid("{} has no .safetensors file", proto::quote(folder.native()));
}

// What load() stored. Other text is kept under a key of its own.
std::map<std::string, std::string> file_metadata(const std::string& text) {
  if (text.empty()) return {};
  try {
    return json::parse(text);
  } catch (const json::exception&) {
    return {{"tensorbus", proto::is_utf8(text) ? text : printable(text)}};
  }
}

// The file has every tensor in full, so a note that cannot be followed loses no element.
void follow_note(Bus& bus, Checkpoint& checkpoint) {
  const auto note = checkpoint.metadata.extract(views_key);
  if (note.empty()) return;
  try {
    checkpoint.tensors =
        restore_views(checkpoint.tensors, note.mapped(), std::bind_front(&Bus::make_readonly, bus));
  } catch (const Error& fault) {
    if (fault.code() != ErrorCode::invalid_argument && fault.code() != ErrorCode::out_of_memory) throw;
    fmt::print(stderr,
               "tensorbus: loading each tensor on its own, without the file's note of their views: {}\n",
               fault.what());
  }
}

void add_note(Checkpoint& checkpoint) {
  checkpoint.metadata.erase(views_key);
  const std::optional<std::string> note = describe_views(checkpoint.tensors);
  if (!note) return;
  // Some releases of transformers refuse a file that has metadata, and no format in it.
  const auto is_torchs = [](const Dict::Item& item) {
    return item.second.tensor().flags().framework == Framework::torch;
  };
  if (std::all_of(checkpoint.tensors.begin(), checkpoint.tensors.end(), is_torchs))
    checkpoint.metadata.try_emplace("format", "pt");
  checkpoint.metadata[views_key] = *note;
}

std::string describe(const Dict& tensors) {
  std::uint64_t bytes = 0;
  for (const auto& [key, tensor] : tensors) bytes += tensor.tensor().size_bytes();
  return fmt::format("{} tensor{}, {}", tensors.size(), tensors.size() == 1 ? "" : "s",
                     proto::describe_bytes(bytes));
}

}  // namespace

void load(const std::function<Bus()>& connect, const std::string& name, const fs::path& source, Device device,
          const std::optional<std::string>& tag) {
  std::error_code unreadable;
  const fs::path file = is_directory(source, unreadable) ? checkpoint_in(source) : source;
  Checkpoint checkpoint = file.extension() == ".json" ? read_shards(file) : read_safetensors(file);
  Bus bus = connect();
  follow_note(bus, checkpoint);
  std::uint64_t version = 0;
  {
    ProgressBar progress;
    version = bus.put(name, checkpoint.tensors,
                      {.readonly = true,
                       .metadata = checkpoint.metadata.empty() ? "" : json(checkpoint.metadata).dump(),
                       .on_progress = std::bind_front(&ProgressBar::update, &progress),
                       .upload_to = device,
                       .tag = tag});
  }
  fmt::print("loaded {}: {}, version {}\n", printable(name), describe(checkpoint.tensors), version);
}

void save(Bus bus, const std::string& name, const fs::path& file) {
  const Versioned stored = bus.get_versioned(name);
  Checkpoint checkpoint{.tensors = {}, .metadata = file_metadata(stored.metadata)};
  for (const auto& [path, value, composite] : leaves_of(stored.value)) {
    const std::string& key = value == &stored.value ? name : path;
    if (value->kind() != Value::Kind::tensor) {
      throw invalid("cannot save {}: it is of kind {}{}, and safetensors has only plain tensors",
                    proto::quote(key), to_string(value->kind()),
                    composite.empty() ? "" : fmt::format(" in a {}", proto::quote(composite)));
    }
    if (checkpoint.tensors.find(key) != nullptr)
      throw invalid("cannot save two tensors as {}", proto::quote(key));
    checkpoint.tensors.set(key, *value);
  }
  add_note(checkpoint);
  {
    ProgressBar progress;
    write_safetensors(file, checkpoint, progress);
  }
  fmt::print("saved {}: {}, version {}\n", printable(file.native()), describe(checkpoint.tensors),
             stored.version);
}

}  // namespace tensorbus::cli
