#pragma once

#include <filesystem>

namespace tensorbus::files {

// The safetensors file, or the index, that a folder stands for. The folder may be a model's, a diffusers
// pipeline's, a sentence-transformers model's, or the one that a Hugging Face cache keeps for any of those.
// Throws invalid_argument if there is none, or with the choices if there are several.
std::filesystem::path checkpoint_in(const std::filesystem::path& folder);

}  // namespace tensorbus::files
