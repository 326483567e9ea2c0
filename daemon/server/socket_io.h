#pragma once

#include <optional>
#include <vector>

#include "daemon/server/succession.h"

namespace tensorbus::server {

// Moves bytes between sessions and their sockets, so that after a crash the next broker knows of each byte
// whether it has moved. Writing and consuming first commit.
class SocketIo {
 public:
  SocketIo(Succession& succession, WarningLog& warnings) : succession_(succession), warnings_(warnings) {}

  // Returns the bytes read, or nothing at the end of the stream. It puts their descriptors in the store.
  std::optional<std::size_t> peek(Session& session, std::size_t most_bytes);
  void consume(Session& session);
  proto::FrameWriter::Status write(Session& session);

 private:
  // Returns how many bytes at the end of `space` must not count as read.
  ssize_t drop_later_descriptors(std::size_t earlier_bytes, std::span<char> space, std::size_t known);
  // Null if the store has no room.
  base::SharedFd keep(base::Fd received);

  Succession& succession_;
  WarningLog& warnings_;
  std::deque<base::Fd> received_;
  std::vector<char> discarded_ = std::vector<char>(64 << 10);
};

}  // namespace tensorbus::server
