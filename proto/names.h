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

// The same for the folder in which a name is cached.
inline std::string checked_cache(std::string_view folder) {
  if (folder.size() > max_path_bytes) {
    throw base::invalid("a path takes at most {} bytes, and this one has {}", max_path_bytes, folder.size());
  }
  return std::string(folder);
}

// Whether a meta view can stand for this type of device, beside those that the bus has.
inline bool is_other_device_type(std::string_view type) {
  return !type.empty() && type.size() <= max_device_type_bytes && type != "cpu" && type != "cuda" &&
         type != "meta" &&
         type.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

}  // namespace tensorbus::proto
