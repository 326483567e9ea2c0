#pragma once

#include <cstdint>
#include <string>

namespace tensorbus::testing {

// The bytes of a safetensors file, sound or not.
inline std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

}  // namespace tensorbus::testing
