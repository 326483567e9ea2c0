#pragma once

#include <unistd.h>

#include <cerrno>

#include "proto/limits.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

inline void describe_process(wire::Process& process) {
  process.set_pid(static_cast<std::uint32_t>(getpid()));
  process.set_program(program_invocation_short_name);
}

inline wire::Request hello_request() {
  wire::Request request;
  request.mutable_hello()->set_version(proto::protocol_version);
  request.mutable_hello()->set_features(proto::required_features);
  describe_process(*request.mutable_hello()->mutable_process());
  return request;
}

}  // namespace tensorbus::detail
