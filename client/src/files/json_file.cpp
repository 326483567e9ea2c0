#include "client/src/files/json_file.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/file_format.h"

namespace tensorbus::files {

std::string read_text_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw base::file_failure("open", path);
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

nlohmann::json read_json_file(const std::filesystem::path& path) try {
  return nlohmann::json::parse(read_text_file(path));
} catch (const nlohmann::json::exception& fault) {
  if (const std::optional<FileFormat> format = format_of_file(path))
    throw base::invalid("{} is {}, not JSON. {}", base::quote(path.native()), format->name, format->advice);
  throw base::invalid("{} is not JSON in UTF-8: {}", base::quote(path.native()), base::quote(fault.what()));
}

bool stays_inside(const std::string& name) {
  const std::filesystem::path path = name;
  return name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::find(path, "..") == path.end();
}

}  // namespace tensorbus::files
