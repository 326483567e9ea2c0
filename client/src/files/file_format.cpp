#include "client/src/files/file_format.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <string>

#include <boost/algorithm/string/predicate.hpp>

namespace tensorbus::files {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::size_t telling_bytes = 4096;
constexpr std::string_view convert_it = "Convert it to safetensors first.";
constexpr std::string_view unpack_it = "Unpack it first.";

struct Signature {
  std::string_view start;
  std::string_view later;  // Anywhere in the telling bytes.
  FileFormat format;
};

// The first that matches counts.
constexpr auto signatures = std::to_array<Signature>({
    {"PK\3\4", "data.pkl", {"a PyTorch checkpoint (a pickle in a zip archive)", convert_it}},
    {"PK\3\4", ".npy", {"a NumPy .npz archive", convert_it}},
    {"PK\3\4", "", {"a zip archive", unpack_it}},
    {"\x80",
     "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
     {"a PyTorch checkpoint (a legacy pickle)", convert_it}},
    {"\x80\2", "", {"a Python pickle", convert_it}},
    {"\x80\3", "", {"a Python pickle", convert_it}},
    {"\x80\4", "", {"a Python pickle", convert_it}},
    {"\x80\5", "", {"a Python pickle", convert_it}},
    {"\x93NUMPY", "", {"a NumPy .npy array", convert_it}},
    {"GGUF", "", {"a GGUF file", convert_it}},
    {"\x89HDF\r\n", "", {"an HDF5 file", convert_it}},
    {"\x1f\x8b", "", {"a gzip archive", unpack_it}},
    {"\x28\xb5\x2f\xfd", "", {"a Zstandard archive", unpack_it}},
    {"", "\0ustar"sv, {"a tar archive", unpack_it}},
    {"version ", "", {"a Git LFS pointer", "Fetch the file with `git lfs pull`."}},
});

}  // namespace

std::optional<FileFormat> format_of_content(std::string_view content) {
  content = content.substr(0, telling_bytes);
  for (const Signature& signature : signatures) {
    if (content.starts_with(signature.start) && content.find(signature.later) != std::string_view::npos)
      return signature.format;
  }
  constexpr std::string_view spaces_and_byte_order_mark = " \t\r\n\xef\xbb\xbf";
  content.remove_prefix(std::min(content.find_first_not_of(spaces_and_byte_order_mark), content.size()));
  if (boost::istarts_with(content, "<!doctype html") || boost::istarts_with(content, "<html"))
    return FileFormat{"an HTML page", "The download may have given a sign-in or an error page."};
  return std::nullopt;
}

std::optional<FileFormat> format_of_file(const std::filesystem::path& path) {
  std::error_code unreadable;
  if (!is_regular_file(path, unreadable)) return std::nullopt;
  std::array<char, telling_bytes> start{};
  std::ifstream file(path, std::ios::binary);
  file.read(start.data(), start.size());
  return format_of_content({start.data(), static_cast<std::size_t>(file.gcount())});
}

}  // namespace tensorbus::files
