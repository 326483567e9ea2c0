#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

// The formats that get mistaken for safetensors, known by their first bytes.
namespace tensorbus::files {

struct FileFormat {
  std::string_view name;    // Such as "a GGUF file".
  std::string_view advice;  // A sentence.
};

std::optional<FileFormat> format_of_content(std::string_view content);
// Nothing, too, for what is not a readable, regular file.
std::optional<FileFormat> format_of_file(const std::filesystem::path& path);

}  // namespace tensorbus::files
