#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorbus::proto {

bool is_utf8(std::string_view text);

// In quotes, and with an escape for whatever a terminal would obey. It takes any bytes.
std::string quote(std::string_view text);

// Returns it, or throws invalid_argument unless it can be the name of a value, a channel or a topic.
std::string checked_name(std::string_view name);

// The same for the tag of a name.
std::string checked_tag(std::string_view tag);

// "300 MiB", "1.5 GiB".
std::string describe_bytes(std::uint64_t bytes);

}  // namespace tensorbus::proto
