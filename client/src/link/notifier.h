#pragma once

#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// How the parts that touch no socket speak to the broker.
class Notifier {
 public:
  virtual ~Notifier() = default;

  // Sends a request that gets no reply. It neither waits nor fails.
  virtual void notify(const wire::Request& request) = 0;
};

}  // namespace tensorbus::detail
