#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json.hpp>

// The small files that describe a model's folder. Errors name the file.
namespace tensorbus::files {

std::string read_text_file(const std::filesystem::path& path);
nlohmann::json read_json_file(const std::filesystem::path& path);

// Whether a name from such a file stays in its folder. It may still be a link to elsewhere, as every file in
// a Hugging Face cache is.
bool stays_inside(const std::string& name);

}  // namespace tensorbus::files
