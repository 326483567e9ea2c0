#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <tensorbus/value.h>

#include "client/cli/terminal.h"

// One safetensors file. Errors name the file, and the tensor where there is one.
namespace tensorbus::cli {

struct Checkpoint {
  Dict tensors;  // Under text keys.
  std::map<std::string, std::string> metadata;
};

// The tensors are private views of the mapped file, in the order of their bytes.
Checkpoint read_safetensors(const std::filesystem::path& path);

// Replaces the file at one stroke. If the metadata has checksum_key, the checksum of what is written goes
// there.
void write_safetensors(const std::filesystem::path& path, const Checkpoint& checkpoint,
                       ProgressBar& progress);

}  // namespace tensorbus::cli
