// Names to files, and back.
#include <tensorbus/bus.h>

#include "client/src/files/model_folder.h"
#include "client/src/files/saved_name.h"
#include "client/src/files/shards.h"

namespace tensorbus {
namespace {

FileReport report_on(const files::Checkpoint& checkpoint, std::vector<std::filesystem::path> paths) {
  FileReport report{.tensors = checkpoint.tensors.size(), .files = std::move(paths)};
  for (const auto& [key, tensor] : checkpoint.tensors) report.bytes += tensor.tensor().size_bytes();
  return report;
}

}  // namespace

WeightsFile::WeightsFile(const std::filesystem::path& source) {
  std::error_code unreadable;
  const std::filesystem::path file = is_directory(source, unreadable) ? files::checkpoint_in(source) : source;
  files_.push_back(file);
  if (file.extension() != ".json") {
    checkpoint_ = std::make_shared<files::Checkpoint>(files::read_safetensors(file));
    return;
  }
  const files::Index index = files::read_index(file);
  checkpoint_ = std::make_shared<files::Checkpoint>(files::read_shards(index));
  for (const auto& [shard, tensors] : index.tensors_by_shard) files_.push_back(index.folder / shard);
}

std::optional<std::string> WeightsFile::metadata(const std::string& key) const {
  const auto found = checkpoint_->metadata.find(key);
  return found == checkpoint_->metadata.end() ? std::nullopt : std::optional(found->second);
}

NameContents WeightsFile::read_exactly(Bus& bus) const {
  return files::exactly_from_checkpoint(*checkpoint_, bus);
}

FileReport write_file(const std::filesystem::path& file, const NameContents& contents,
                      std::string_view bare_key, const OnProgress& on_progress) {
  const files::Checkpoint checkpoint = files::to_checkpoint(contents, std::string(bare_key));
  files::write_safetensors(file, checkpoint, on_progress);
  return report_on(checkpoint, {file});
}

FileReport Bus::save(std::string_view name, const std::filesystem::path& file,
                     const OnProgress& on_progress) {
  Versioned stored = get_versioned(name);
  FileReport report =
      write_file(file, {std::move(stored.value), stored.metadata, stored.tag}, name, on_progress);
  report.version = stored.version;
  return report;
}

FileReport Bus::load(std::string_view name, const std::filesystem::path& source, const LoadOptions& options) {
  return load(name, WeightsFile(source), options);
}

FileReport Bus::load(std::string_view name, const WeightsFile& source, const LoadOptions& options) {
  files::Restored restored = files::from_checkpoint(*source.checkpoint_, options.device,
                                                    std::bind_front(&Bus::make_readonly, *this));
  FileReport report = report_on(*source.checkpoint_, source.files_);
  report.warnings = std::move(restored.warnings);
  report.version = put(name, restored.contents.value,
                       {.readonly = true,
                        .metadata = restored.contents.metadata,
                        .on_progress = options.on_progress,
                        .upload_to = options.device,
                        .tag = options.tag ? options.tag : restored.contents.tag});
  return report;
}

}  // namespace tensorbus
