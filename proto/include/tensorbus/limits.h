#pragma once

#include <cstddef>

namespace tensorbus {

/// The limits of a value that is sent: its nesting, its items and keys, and its size without tensors' bytes.
inline constexpr std::size_t max_value_depth = 128;
inline constexpr std::size_t max_value_items = std::size_t{1} << 23;
inline constexpr std::size_t max_value_bytes = std::size_t{256} << 20;

/// The longest type of device that a meta view can stand for.
inline constexpr std::size_t max_device_type_bytes = 16;

}  // namespace tensorbus
