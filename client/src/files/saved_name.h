#pragma once

#include <string>
#include <vector>

#include <tensorbus/bus.h>

#include "client/src/files/aliasing.h"
#include "client/src/files/safetensors.h"
#include "client/src/files/value_note.h"

// A name as the tensors and the metadata of a file, and back.
namespace tensorbus::files {

// `name` is the key of a bare tensor.
Checkpoint to_checkpoint(const NameContents& contents, const std::string& name);

struct Restored {
  NameContents contents;
  std::vector<std::string> warnings;  // One for each note that was not followed.
};

// The file has every tensor in full, so a note that cannot be followed loses no element. `device` is where
// the tensors are to go.
Restored from_checkpoint(const Checkpoint& checkpoint, Device device, const MakeStorages& make_storages);

// The same in sealed memory of the bus, but it throws where that would warn.
NameContents exactly_from_checkpoint(const Checkpoint& checkpoint, Bus& bus);

}  // namespace tensorbus::files
