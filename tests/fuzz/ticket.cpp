#include <algorithm>
#include <cctype>

#include <tensorbus/error.h>

#include "client/src/api/ticket_text.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {

void try_input(std::string_view input) try {
  const std::string again = detail::ticket_text(detail::parse_ticket(input));
  require(std::ranges::equal(again, input, {}, {}, [](unsigned char letter) { return std::tolower(letter); }),
          "a ticket has one spelling, apart from case");
} catch (const Error& refusal) {
  require(std::ranges::none_of(std::string_view(refusal.what()),
                               [](unsigned char letter) { return std::iscntrl(letter) != 0; }),
          "a message has no control character");
}

}  // namespace tensorbus::fuzz
