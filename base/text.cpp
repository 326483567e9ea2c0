#include "base/text.h"

#include <array>

#include <fmt/format.h>
#include <boost/locale/utf.hpp>

namespace tensorbus::base {

bool is_utf8(std::string_view text) {
  namespace utf = boost::locale::utf;
  for (const auto* next = text.begin(); next != text.end();) {
    if (!utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, text.end()))) return false;
  }
  return true;
}

std::string quote(std::string_view text) {
  // On a broken sequence, the {:?} of fmt 9 can read past the text and abort. So it gets none.
  namespace utf = boost::locale::utf;
  std::string result = "\"";
  for (const auto* next = text.begin(); next != text.end();) {
    const auto* const first = next;
    if (utf::is_valid_codepoint(utf::utf_traits<char>::decode(next, text.end()))) {
      const std::string letter = fmt::format("{:?}", std::string_view(first, next));
      result.append(letter, 1, letter.size() - 2);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(*first));
      next = first + 1;
    }
  }
  return result + '"';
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

}  // namespace tensorbus::base
