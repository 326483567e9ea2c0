#pragma once

#include <cstddef>
#include <span>

namespace tensorbus::detail {

// As memcpy, for bytes that another process is to read. Those that outgrow the cache go past it, and on
// several threads while cores are free.
void bulk_copy(std::byte* target, std::span<const std::byte> source);

}  // namespace tensorbus::detail
