#include "daemon/server/reclaimer.h"

#include <fcntl.h>

#include <future>

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace tensorbus::server {

Reclaimer::Reclaimer() : thread_(std::make_unique<boost::asio::thread_pool>(1)) {}

Reclaimer::~Reclaimer() { thread_->join(); }

base::SharedFd Reclaimer::adopt(base::Fd file) {
  if (!file) return nullptr;
  return {new base::Fd(std::move(file)),
          [this](base::Fd* last) { destroy(std::shared_ptr<base::Fd>(last)); }};
}

void Reclaimer::destroy(std::shared_ptr<void> object) {
  boost::asio::post(*thread_, [doomed = std::move(object)] {});
}

void Reclaimer::punch(base::SharedFd file, std::uint64_t offset, std::uint64_t bytes) {
  boost::asio::post(*thread_, [file = std::move(file), offset, bytes] {
    // This fails only if a staged file was sealed meanwhile, and then closing it frees the pages.
    fallocate(file->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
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
