#include "base/errors.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "client/src/files/model_folder.h"
#include "client/src/files/saved_name.h"
#include "client/src/files/shards.h"

namespace tensorbus::cli {
namespace {

namespace fs = std::filesystem;

struct Source {
  files::Checkpoint checkpoint;
  std::vector<fs::path> files;
};

Source read_source(const fs::path& file) {
  if (file.extension() != ".json") return {files::read_safetensors(file), {file}};
  const files::Index index = files::read_index(file);
  Source source{files::read_shards(index), {file}};
  for (const auto& [shard, tensors] : index.tensors_by_shard) source.files.push_back(index.folder / shard);
  return source;
}

std::string describe(const Dict& tensors) {
  std::uint64_t bytes = 0;
  for (const auto& [key, tensor] : tensors) bytes += tensor.tensor().size_bytes();
  return fmt::format("{} tensor{}, {}", tensors.size(), tensors.size() == 1 ? "" : "s",
                     base::describe_bytes(bytes));
}

// transformers would apply it on top of the model.
void mention_adapter_beside(const fs::path& file) {
  const fs::path config = file.parent_path() / "adapter_config.json";
  if (exists(config) && !file.filename().native().starts_with("adapter_model"))
    fmt::print("  without the adapter of {}\n", printable(config.native()));
}

}  // namespace

void load(const std::function<Bus()>& connect, const std::string& name, const fs::path& source, Device device,
          const std::optional<std::string>& tag) {
  std::error_code unreadable;
  const bool is_folder = is_directory(source, unreadable);
  const Source read = read_source(is_folder ? files::checkpoint_in(source) : source);
  Bus bus = connect();
  const files::Restored restored =
      files::from_checkpoint(read.checkpoint, device, std::bind_front(&Bus::make_readonly, bus));
  for (const std::string& warning : restored.warnings) fmt::print(stderr, "tensorbus: {}\n", warning);
  std::uint64_t version = 0;
  {
    ProgressBar progress;
    version = bus.put(name, restored.contents.value,
                      {.readonly = true,
                       .metadata = restored.contents.metadata,
                       .on_progress = std::bind_front(&ProgressBar::update, &progress),
                       .upload_to = device,
                       .tag = tag ? tag : restored.contents.tag});
  }
  fmt::print("loaded {}: {}, version {}\n", printable(name), describe(read.checkpoint.tensors), version);
  for (const fs::path& file : read.files) fmt::print("  from {}\n", printable(file.native()));
  if (is_folder) mention_adapter_beside(read.files.front());
}

void save(Bus bus, const std::string& name, const fs::path& file) {
  Versioned stored = bus.get_versioned(name);
  const files::Checkpoint checkpoint =
      files::to_checkpoint({std::move(stored.value), stored.metadata, stored.tag}, name);
  {
    ProgressBar progress;
    files::write_safetensors(file, checkpoint, std::bind_front(&ProgressBar::update, &progress));
  }
  fmt::print("saved {}: {}, version {}\n", printable(file.native()), describe(checkpoint.tensors),
             stored.version);
}

}  // namespace tensorbus::cli
