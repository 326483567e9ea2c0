#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorbus::base {

bool is_utf8(std::string_view text);

// In quotes, and with an escape for whatever a terminal would obey. It takes any bytes.
std::string quote(std::string_view text);

// "300 MiB", "1.5 GiB".
std::string describe_bytes(std::uint64_t bytes);

}  // namespace tensorbus::base
