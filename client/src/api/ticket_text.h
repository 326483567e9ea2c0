#pragma once

#include <string>
#include <string_view>

#include "proto/ids.h"

namespace tensorbus::detail {

struct TicketParts {
  std::uint64_t broker_id = 0;
  proto::TicketToken token;
};

std::string ticket_text(const TicketParts& parts);
// Throws invalid_argument.
TicketParts parse_ticket(std::string_view text);

}  // namespace tensorbus::detail
