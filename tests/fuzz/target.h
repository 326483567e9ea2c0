#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace tensorbus::fuzz {

// Each target defines this. Whatever it throws is a finding.
void try_input(std::string_view input);

inline void require(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(promise);
}

}  // namespace tensorbus::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers,readability-identifier-naming): a program has one target.
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerTestOneInput(const std::uint8_t* data,
                                                                     std::size_t size) {
  tensorbus::fuzz::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
