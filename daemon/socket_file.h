#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <stdexcept>

#include <boost/interprocess/sync/file_lock.hpp>

#include "base/fd.h"

namespace tensorbus::daemon {

class SocketTaken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A listening socket at a path that no other broker has.
class SocketFile {
 public:
  // Replaces a stale socket. Throws SocketTaken if a broker is alive at this path.
  SocketFile(std::filesystem::path path, std::optional<gid_t> group);
  SocketFile(const SocketFile&) = delete;
  SocketFile& operator=(const SocketFile&) = delete;
  ~SocketFile();

  [[nodiscard]] const base::Fd& socket() const { return socket_; }

 private:
  void take_lock();
  void remove_stale_socket() const;
  void listen(std::optional<gid_t> group);

  std::filesystem::path path_;
  boost::interprocess::file_lock lock_;
  base::Fd socket_;
  ino_t inode_ = 0;
};

}  // namespace tensorbus::daemon
