#pragma once

#include <string>
#include <string_view>

#include "base/errors.h"
#include "base/text.h"
#include "proto/limits.h"

namespace tensorbus::proto {

// Returns the name, or throws invalid_argument unless it can be that of a value, a channel or a topic.
inline std::string checked_name(std::string_view name) {
  if (name.empty() || name.size() > max_name_bytes) {
    throw base::invalid("a name takes 1 to {} bytes, and this one has {}", max_name_bytes, name.size());
  }
  if (!base::is_utf8(name)) throw base::invalid("the name {} is not UTF-8", base::quote(name));
  return std::string(name);
}

// The same for the tag of a name.
inline std::string checked_tag(std::string_view tag) {
  if (tag.size() > max_name_bytes) {
    throw base::invalid("a tag takes at most {} bytes, and this one has {}", max_name_bytes, tag.size());
  }
  return std::string(tag);
}

}  // namespace tensorbus::proto
