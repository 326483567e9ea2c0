#pragma once

#include <string>
#include <string_view>

namespace tensorbus::proto {

// Returns the name, or throws invalid_argument unless it can be that of a value, a channel or a topic.
std::string checked_name(std::string_view name);

// The same for the tag of a name.
std::string checked_tag(std::string_view tag);

}  // namespace tensorbus::proto
