#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>

namespace tensorbus::server {

// Lets Asio wait on a descriptor that something else owns.
class Watch : public boost::asio::posix::stream_descriptor {
 public:
  using boost::asio::posix::stream_descriptor::stream_descriptor;
  ~Watch() { release(); }
};

}  // namespace tensorbus::server
