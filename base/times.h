#pragma once

#include <chrono>
#include <ctime>

namespace tensorbus::base {

inline timespec to_timespec(std::chrono::nanoseconds span) {
  constexpr std::chrono::seconds second(1);
  return {.tv_sec = span / second, .tv_nsec = (span % second).count()};
}

}  // namespace tensorbus::base
