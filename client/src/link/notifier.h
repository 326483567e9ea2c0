#pragma once

#include "proto/ids.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// How the parts that touch no socket speak to the broker.
class Notifier {
 public:
  virtual ~Notifier() = default;

  // Sends a request that gets no reply. It neither waits nor fails.
  virtual void notify(const wire::Request& request) = 0;
};

// The notice that ends a lease.
inline wire::Request settlement(proto::HandleId handle, proto::RequestId lease,
                                wire::Settle::Outcome outcome) {
  wire::Request request;
  request.mutable_settle()->set_handle(handle);
  request.mutable_settle()->set_lease(lease);
  request.mutable_settle()->set_outcome(outcome);
  return request;
}

}  // namespace tensorbus::detail
