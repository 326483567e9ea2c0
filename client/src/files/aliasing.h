#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <tensorbus/value.h>

// safetensors has only row-major tensors, each with bytes of its own. A note in a file's metadata says which
// views they were. docs/reference/files.md gives its format.
namespace tensorbus::files {

inline constexpr const char* views_key = "tensorbus.views";

// Nothing if each tensor is the whole of a storage of its own, in row-major order.
std::optional<std::string> describe_views(const Dict& tensors);

// As Bus::make_readonly().
using MakeStorages = std::function<std::vector<Storage>(
    const std::vector<std::uint64_t>& sizes, const std::function<void(const std::vector<Tensor>&)>& fill)>;

// `tensors` are a file's. Those that the note describes become views of new storages, with the same elements.
// Throws invalid_argument if the note does not fit them, as after another program has changed the file.
Dict restore_views(const Dict& tensors, const std::string& note, const MakeStorages& make_storages);

}  // namespace tensorbus::files
