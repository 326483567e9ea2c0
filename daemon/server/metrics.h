#pragma once

#include <functional>
#include <memory>
#include <string>

#include "daemon/core/taken_requests.h"
#include "daemon/server/warning_log.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::server {

struct Readings {
  wire::Stats stats;
  wire::Activity activity;
  WarningLog::Counts troubles{};
  std::uint64_t connections = 0;
  std::uint64_t journal_bytes = 0;
  std::map<std::string, core::CallTally> services{};
};

// Serves /metrics to Prometheus, on threads of its own.
class Metrics {
 public:
  using Post = std::function<void(std::function<void()>)>;

  // `post` must be thread-safe, and run its argument where `read` may be called. Throws Error.
  Metrics(const std::string& address, Post post, std::function<Readings()> read);
  ~Metrics();

  [[nodiscard]] int port() const;

 private:
  class Source;
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace tensorbus::server
