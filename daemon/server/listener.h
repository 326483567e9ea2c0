#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <stdexcept>

#include <boost/interprocess/sync/file_lock.hpp>

#include "proto/fd.h"

namespace tensorbus::server {

class SocketTaken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The broker's socket, and who may come in by it.
class Listener {
 public:
  // Replaces a stale socket. Throws SocketTaken if a broker is alive at this path.
  Listener(std::filesystem::path path, std::optional<gid_t> group);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  // Empty if nobody is waiting, or if the one who was has been turned away with a reason.
  proto::Fd accept();

 private:
  void take_lock();
  void remove_stale_socket() const;
  void listen();
  [[nodiscard]] bool is_welcome(const proto::Fd& client) const;

  std::filesystem::path path_;
  std::optional<gid_t> group_;
  boost::interprocess::file_lock lock_;
  proto::Fd socket_;
  proto::Fd spare_;  // Given up at the descriptor limit, to accept a client and tell it so.
};

}  // namespace tensorbus::server
