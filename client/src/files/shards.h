#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "client/src/files/safetensors.h"

// A checkpoint in several files, with an index that says which file has each tensor.
namespace tensorbus::files {

struct Index {
  std::filesystem::path folder;
  std::map<std::string, std::set<std::string>> tensors_by_shard;
};

Index read_index(const std::filesystem::path& path);

// All tensors of the shards, those that the index omits too. Of a tensor that is in two shards, the index
// says which counts. If it does not say, and they differ, this throws.
Checkpoint read_shards(const Index& index);

}  // namespace tensorbus::files
