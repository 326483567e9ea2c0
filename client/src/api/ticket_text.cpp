#include "client/src/api/ticket_text.h"

#include <charconv>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::detail {
namespace {

// A ticket is this prefix, then the broker's id and the token's two words, each as 16 hexadecimal digits.
constexpr std::string_view prefix = "tb1-";
constexpr std::size_t word_digits = 16;

Error not_a_ticket(std::string_view text) {
  constexpr std::size_t most_shown = 80;
  return base::invalid("{} is not a ticket", base::quote(text.substr(0, most_shown)));
}

}  // namespace

std::string ticket_text(const TicketParts& parts) {
  return fmt::format("{}{:016x}{:016x}{:016x}", prefix, parts.broker_id, parts.token.high, parts.token.low);
}

TicketParts parse_ticket(std::string_view text) {
  if (!text.starts_with(prefix) || text.size() != prefix.size() + 3 * word_digits) throw not_a_ticket(text);
  const auto word = [&](std::size_t index) {
    const std::string_view digits = text.substr(prefix.size() + index * word_digits, word_digits);
    std::uint64_t number = 0;
    if (std::from_chars(digits.begin(), digits.end(), number, 16).ptr != digits.end())
      throw not_a_ticket(text);
    return number;
  };
  return {word(0), {word(1), word(2)}};
}

}  // namespace tensorbus::detail
