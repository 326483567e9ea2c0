// The limits of a value, for a walk that refuses it before it has taken much time or memory.
#pragma once

#include <string>

#include <tensorbus/error.h>
#include <tensorbus/value.h>

namespace tensorbus::python {

inline void check_depth(std::size_t depth) {
  if (depth <= max_value_depth) return;
  throw Error(ErrorCode::invalid_argument,
              "it is nested more than " + std::to_string(max_value_depth) + " deep, or contains itself");
}

struct ValueSize {
  std::size_t items = 0;  // Keys too.
  std::size_t bytes = 0;  // Of strings and bytes.

  void check_room_for(std::size_t more_items) const {
    if (items + more_items <= max_value_items) return;
    throw Error(ErrorCode::invalid_argument,
                "a value may have " + std::to_string(max_value_items) + " items and keys");
  }

  void add(ValueSize more) {
    check_room_for(more.items);
    items += more.items;
    bytes += more.bytes;
    if (bytes <= max_value_bytes) return;
    throw Error(ErrorCode::invalid_argument, "a value's strings and bytes may take " +
                                                 std::to_string(max_value_bytes >> 20) +
                                                 " MiB. Send more as a tensor.");
  }

  [[nodiscard]] ValueSize since(ValueSize earlier) const {
    return {items - earlier.items, bytes - earlier.bytes};
  }
};

}  // namespace tensorbus::python
