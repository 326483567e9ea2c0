#pragma once

#include <optional>
#include <string>

#include <tensorbus/files.h>

// safetensors has only tensors under text keys. A note in a file's metadata has the rest of a name.
// docs/reference/files.md gives its format.
namespace tensorbus::files {

inline constexpr const char* value_key = "tensorbus.value";

struct Flattened {
  Dict tensors;  // Under their paths, joined by dots. A storage is a uint8 tensor.
  std::string note;
};

// A value that is itself a tensor or a storage goes under `bare_key`. Throws invalid_argument if two tensors
// would have one key.
Flattened flatten(const NameContents& contents, const std::string& bare_key);

// The reverse. Throws invalid_argument if the note is damaged, or does not list each tensor once.
// The tensors are bound for `device`, so they stay NumPy's only if that is the cpu.
NameContents unflatten(const Dict& tensors, const std::string& note, Device device);

}  // namespace tensorbus::files
