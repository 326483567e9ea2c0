#pragma once

#include <poll.h>

#include <functional>

#include "base/checked_fd.h"
#include "client/src/link/lock.h"
#include "proto/frames.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// All that a connection knows of how messages travel. Nothing here blocks.
class Transport {
 public:
  using EventHandler = std::function<void(wire::Event& event, base::Fd descriptor)>;

  // Its callers must have the mutex.
  Transport(base::Fd socket, const ConnectionMutex& mutex) : socket_(std::move(socket)), mutex_(mutex) {}

  // Returns the position that has_sent() must reach.
  std::uint64_t queue(const wire::Request& request, base::SharedFd descriptor = nullptr);
  // A broker that has hung up is reported by receive(), after its last words.
  void send_queued();
  // Nothing can be sent after this.
  void drop_backlog() { writer_ = {writer_.written(), {}, {}}; }
  [[nodiscard]] bool has_sent(std::uint64_t position) const { return writer_.written() >= position; }
  [[nodiscard]] std::size_t backlog() const { return writer_.backlog(); }
  [[nodiscard]] bool has_backlog() const { return writer_.backlog() > 0; }

  // Handles what one read brings. Returns its bytes, or nothing at the end of the stream. Throws
  // ProtocolError.
  std::optional<std::size_t> receive(const EventHandler& handle);

  // The program itself has closed the socket's descriptor. The stream then counts as ended.
  [[nodiscard]] bool is_closed() const { return socket() < 0; }
  [[nodiscard]] bool has_received() const { return received_ > 0; }

  // Changes whenever a byte moves either way.
  [[nodiscard]] std::uint64_t progress() const { return writer_.written() + received_; }
  // What to poll for until more can move.
  [[nodiscard]] pollfd interest() const;
  // The socket did not take all at the last try.
  [[nodiscard]] bool is_stalled() const { return status_ != proto::FrameWriter::Status::done; }
  // The backlog waits for something that poll cannot report.
  [[nodiscard]] bool must_retry() const { return status_ == proto::FrameWriter::Status::postponed; }

 private:
  [[nodiscard]] int socket() const;

  base::CheckedFd socket_;
  const ConnectionMutex& mutex_;
  mutable int checked_socket_ = -1;
  mutable std::uint64_t checked_in_turn_ = 0;
  proto::FrameReader reader_;
  proto::FrameWriter writer_;
  proto::FrameWriter::Status status_ = proto::FrameWriter::Status::done;
  std::uint64_t received_ = 0;
};

}  // namespace tensorbus::detail
