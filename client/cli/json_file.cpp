#include "client/cli/json_file.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "client/cli/file_format.h"
#include "proto/errors.h"
#include "proto/text.h"

namespace tensorbus::cli {

std::string read_text_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw proto::file_failure("open", path);
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

nlohmann::json read_json_file(const std::filesystem::path& path) try {
  return nlohmann::json::parse(read_text_file(path));
} catch (const nlohmann::json::exception& fault) {
  if (const std::optional<FileFormat> format = format_of_file(path))
    throw proto::invalid("{} is {}, not JSON. {}", proto::quote(path.native()), format->name, format->advice);
  throw proto::invalid("{} is not JSON in UTF-8: {}", proto::quote(path.native()),
                       proto::quote(fault.what()));
}

bool stays_inside(const std::string& name) {
  const std::filesystem::path path = name;
  return name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace tensorbus::cli
