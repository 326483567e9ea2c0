#include "client/src/files/saved_name.h"

#include <algorithm>
#include <future>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/checksum.h"

namespace tensorbus::files {
namespace {

using nlohmann::json;
using Metadata = std::map<std::string, std::string>;

// Holds a name's metadata that is not a JSON object of strings.
constexpr const char* free_text_key = "tensorbus";

Metadata without_notes(Metadata metadata) {
  for (const char* key : {views_key, value_key, checksum_key}) metadata.erase(key);
  return metadata;
}

// Some releases of transformers refuse a file that has metadata, and no format in it.
Metadata with_format(Metadata metadata) {
  metadata.try_emplace("format", "pt");
  return metadata;
}

bool is_free_text(const Metadata& metadata) {
  const auto text = metadata.find(free_text_key);
  return text != metadata.end() && with_format(metadata) == with_format({*text});
}

Metadata file_metadata(const std::string& text) {
  if (text.empty() || !base::is_utf8(text)) return {};
  const json object = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (object.is_object() && std::ranges::all_of(object, &json::is_string)) {
    Metadata metadata = without_notes(object.get<Metadata>());
    if (!metadata.empty() && !is_free_text(metadata)) return metadata;
  }
  return {{free_text_key, text}};
}

std::string name_metadata(const Metadata& metadata) {
  if (is_free_text(metadata)) return metadata.at(free_text_key);
  return metadata.empty() ? "" : json(metadata).dump();
}

bool needs_value_note(const NameContents& contents) {
  const auto is_plain = [](const Dict::Item& item) {
    return std::holds_alternative<std::string>(item.first.value) && item.second.kind() == Value::Kind::tensor;
  };
  return contents.tag || !base::is_utf8(contents.metadata) || contents.value.kind() != Value::Kind::dict ||
         !std::all_of(contents.value.dict().begin(), contents.value.dict().end(), is_plain);
}

bool are_all_torchs(const Dict& tensors) {
  return std::ranges::all_of(tensors, [](const Dict::Item& item) {
    return item.second.tensor().flags().framework == Framework::torch;
  });
}

Dict follow_views_note(const Checkpoint& file, const MakeStorages& make_storages) {
  const auto note = file.metadata.find(views_key);
  return note == file.metadata.end() ? file.tensors
                                     : restore_views(file.tensors, note->second, make_storages);
}

Dict try_views_note(const Checkpoint& file, const MakeStorages& make_storages,
                    std::vector<std::string>& warnings) try {
  return follow_views_note(file, make_storages);
} catch (const Error& fault) {
  if (fault.code() != ErrorCode::invalid_argument && fault.code() != ErrorCode::out_of_memory) throw;
  warnings.push_back(fmt::format("loading each tensor on its own, without the file's note of their views: {}",
                                 fault.what()));
  return file.tensors;
}

void check_is_unchanged(const Checkpoint& file, const std::string& checksum_now) {
  const auto checksum = file.metadata.find(checksum_key);
  if (checksum == file.metadata.end() || checksum->second != checksum_now)
    throw base::invalid("the tensors or the note have changed since the file was saved");
}

NameContents follow_value_note(const Checkpoint& file, const Dict& tensors, Device device) {
  NameContents contents = unflatten(tensors, file.metadata.at(value_key), device);
  // Another program may have edited the metadata alone.
  const Metadata present = without_notes(file.metadata);
  if (with_format(present) != with_format(file_metadata(contents.metadata)))
    contents.metadata = name_metadata(present);
  return contents;
}

NameContents as_flat_dict(const Checkpoint& file, Dict tensors) {
  return {std::move(tensors), name_metadata(without_notes(file.metadata)), std::nullopt};
}

}  // namespace

Checkpoint to_checkpoint(const NameContents& contents, const std::string& name) {
  Flattened flat = flatten(contents, name);
  Checkpoint checkpoint{.tensors = std::move(flat.tensors), .metadata = file_metadata(contents.metadata)};
  if (const std::optional<std::string> views = describe_views(checkpoint.tensors)) {
    if (are_all_torchs(checkpoint.tensors)) checkpoint.metadata = with_format(checkpoint.metadata);
    checkpoint.metadata[views_key] = *views;
  }
  if (needs_value_note(contents)) {
    checkpoint.metadata = with_format(checkpoint.metadata);
    checkpoint.metadata[value_key] = std::move(flat.note);
    checkpoint.metadata[checksum_key] = "";
  }
  return checkpoint;
}

Restored from_checkpoint(const Checkpoint& checkpoint, Device device, const MakeStorages& make_storages) {
  Restored restored;
  Dict tensors = try_views_note(checkpoint, make_storages, restored.warnings);
  if (checkpoint.metadata.contains(value_key)) {
    try {
      restored.contents = follow_value_note(checkpoint, tensors, device);
      check_is_unchanged(checkpoint, checksum_of(checkpoint));
      return restored;
    } catch (const Error& fault) {
      restored.warnings.push_back(
          fmt::format("loading a flat dict of the tensors, without the file's note of their tag, nesting and "
                      "other items: {}",
                      fault.what()));
    }
  }
  restored.contents = as_flat_dict(checkpoint, std::move(tensors));
  return restored;
}

NameContents exactly_from_checkpoint(const Checkpoint& checkpoint, Bus& bus) {
  const bool has_note = checkpoint.metadata.contains(value_key);
  // It takes half as long as the copy, so it runs beside that.
  std::future<std::string> checksum;
  if (has_note) checksum = std::async([&] { return checksum_of(checkpoint); });
  Dict tensors = follow_views_note(checkpoint, std::bind_front(&Bus::make_readonly, bus));
  NameContents contents = has_note ? follow_value_note(checkpoint, tensors, Device::cpu())
                                   : as_flat_dict(checkpoint, std::move(tensors));
  contents.value = bus.seal(contents.value);
  if (has_note) check_is_unchanged(checkpoint, checksum.get());
  return contents;
}

}  // namespace tensorbus::files
