#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

// One safetensors file. Errors name the file, and the tensor where there is one.
namespace tensorbus::files {

struct Checkpoint {
  Dict tensors;  // Under text keys.
  std::map<std::string, std::string> metadata;
};

// The tensors are private views of the mapped file, in the order of their bytes.
Checkpoint read_safetensors(const std::filesystem::path& path);

// Replaces the file at one stroke. If the metadata has checksum_key, the checksum of what is written goes
// there.
void write_safetensors(const std::filesystem::path& path, const Checkpoint& checkpoint,
                       const OnProgress& on_progress);

}  // namespace tensorbus::files
