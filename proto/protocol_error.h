#pragma once

#include <stdexcept>

namespace tensorbus::proto {

// The other side broke the protocol, so the connection ends. An Error only refuses one request.
class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tensorbus::proto
