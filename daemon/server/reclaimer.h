#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/fd.h"

namespace boost::asio {
class thread_pool;
}

namespace tensorbus::server {

// Does on its own thread what can take the kernel a long time: punching holes, and the last close of a file
// or of a socket that has files queued in it.
class Reclaimer {
 public:
  Reclaimer();
  ~Reclaimer();

  // It does these in order. So a file that is to be punched may be closed only through it.
  void close(std::vector<base::Fd> files);
  void punch(const base::Fd& file, std::uint64_t offset, std::uint64_t bytes);
  // Returns once all that it has been given is done.
  void finish();

 private:
  std::unique_ptr<boost::asio::thread_pool> thread_;
};

}  // namespace tensorbus::server
