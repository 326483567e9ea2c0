#pragma once

#include <tensorbus/error.h>

#include "proto/tensorbus.pb.h"

// An Error on the wire.
namespace tensorbus::proto {

inline void write_failure(wire::Failure& failure, const Error& error) {
  failure.set_code(static_cast<std::uint32_t>(error.code()));
  failure.set_message(error.what());
}

inline Error read_failure(const wire::Failure& failure) {
  return {static_cast<ErrorCode>(failure.code()), failure.message()};
}

}  // namespace tensorbus::proto
