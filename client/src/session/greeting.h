#pragma once

#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "proto/limits.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// Null for the program's own name. It is never freed, since another thread may be reading it.
inline std::atomic<const std::string*> default_label = nullptr;

inline void describe_process(wire::Process& process, const std::string& label) {
  process.set_pid(static_cast<std::uint32_t>(getpid()));
  process.set_label(label);
}

inline wire::Request hello_request() {
  wire::Request request;
  request.mutable_hello()->set_version(proto::protocol_version);
  request.mutable_hello()->set_features(proto::required_features);
  const std::string* const label = default_label;
  describe_process(*request.mutable_hello()->mutable_process(),
                   label != nullptr ? *label : program_invocation_short_name);
  return request;
}

}  // namespace tensorbus::detail
