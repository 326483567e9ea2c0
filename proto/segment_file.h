#pragma once

#include <cstdint>

#include "base/fd.h"

// A segment of the host is a memfd whose seals make it safe to map: nobody can shrink it under a reader.
namespace tensorbus::proto {

// F_SEAL_FUTURE_WRITE, from Linux 5.1.
inline constexpr int seal_future_write = 0x10;

enum class SegmentState : std::uint8_t {
  writable,  // For good: nobody can add a seal.
  staged,    // Being filled by its owner. It takes no storage until it is sealed.
  sealed,    // Nobody can write to it.
};

base::Fd create_segment_file(std::uint64_t bytes, SegmentState state, const char* name = "tensorbus");

// Turns a staged file into a sealed one. No writable mapping of it may be left.
void seal_segment_file(const base::Fd& file);

// Returns the file's size. Throws invalid_argument unless it is a memfd in this state.
std::uint64_t check_segment_file(const base::Fd& file, SegmentState state);

}  // namespace tensorbus::proto
