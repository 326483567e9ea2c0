#include "daemon/server/reclaimer.h"

#include <fcntl.h>

#include <future>

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace tensorbus::server {

Reclaimer::Reclaimer() : thread_(std::make_unique<boost::asio::thread_pool>(1)) {}

Reclaimer::~Reclaimer() { thread_->join(); }

void Reclaimer::close(std::vector<base::Fd> files) {
  boost::asio::post(*thread_, [doomed = std::move(files)] {});
}

void Reclaimer::punch(const base::Fd& file, std::uint64_t offset, std::uint64_t bytes) {
  boost::asio::post(*thread_, [number = file.get(), offset, bytes] {
    // This fails under gVisor, and if a staged file was sealed meanwhile. Closing it then frees the pages.
    fallocate(number, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(bytes));
  });
}

void Reclaimer::finish() {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  boost::asio::post(*thread_, [done] { done->set_value(); });
  finished.wait();
}

}  // namespace tensorbus::server
