#include "proto/text.h"

#include <array>

#include <boost/locale/utf.hpp>

#include "proto/errors.h"
#include "proto/limits.h"

namespace tensorbus::proto {

bool is_utf8(std::string_view text) {
  namespace utf = boost::locale::utf;
  for (const auto* next = text.begin(); next != text.end();) {
    if (!utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, text.end()))) return false;
  }
  return true;
}

std::string checked_name(std::string_view name) {
  if (name.empty() || name.size() > max_name_bytes) {
    throw invalid("a name takes 1 to {} bytes, and this one has {}", max_name_bytes, name.size());
  }
  if (!is_utf8(name)) throw invalid("the name {:?} is not UTF-8", name);
  return std::string(name);
}

std::string checked_tag(std::string_view tag) {
  if (tag.size() > max_name_bytes) {
    throw invalid("a tag takes at most {} bytes, and this one has {}", max_name_bytes, tag.size());
  }
  return std::string(tag);
}

std::string describe_bytes(std::uint64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  while (amount >= 1024) {
    amount /= 1024;
    ++unit;
  }
  return fmt::format("{:.4g} {}", amount, units.at(unit));
}

}  // namespace tensorbus::proto
