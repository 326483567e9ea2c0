#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"

namespace google::protobuf {
class MessageLite;
}

// Messages and descriptors over a stream socket. Nothing here blocks or raises SIGPIPE.
namespace tensorbus::proto {

struct FrameHeader {
  std::uint32_t payload_bytes;
  std::uint32_t descriptors;  // 0 or 1. It arrives with the header's first byte.
};

struct Frame {
  std::string_view payload;  // Valid until the reader's next fill().
  base::Fd descriptor;       // Empty if none was sent, and if this process had no room for it.
};

// What the headers say in a stretch of a stream that begins with a frame.
struct HeaderSurvey {
  std::size_t descriptors = 0;
  std::size_t torn_header_bytes = 0;  // At the end.
};
HeaderSurvey survey_headers(std::string_view stream);

class FrameReader {
 public:
  // As base::receive_with(), on some socket. `space` lies right behind unread().
  using Receive = std::function<ssize_t(std::span<char> space, std::deque<base::Fd>& descriptors)>;

  FrameReader() = default;
  // Goes on where another left off.
  FrameReader(std::string_view unread, std::deque<base::Fd> descriptors);

  // Reads once. Returns the bytes read, 0 if there were none, and nothing at the end of the stream.
  // It reads more than `most_bytes` only for a larger frame that has begun.
  std::optional<std::size_t> fill(int socket, std::size_t most_bytes = SIZE_MAX);
  std::optional<std::size_t> fill(const Receive& receive, std::size_t most_bytes);
  // Takes the next whole frame. Throws ProtocolError.
  std::optional<Frame> next();

  [[nodiscard]] std::string_view unread() const { return {buffer_.data() + begin_, end_ - begin_}; }
  [[nodiscard]] const std::deque<base::Fd>& descriptors() const { return descriptors_; }

 private:
  void make_room();

  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::deque<base::Fd> descriptors_;
};

class FrameWriter {
 public:
  enum class Status : std::uint8_t {
    done,
    socket_full,  // Try again when the socket is writable.
    postponed,    // Too many descriptors are in flight. No event tells when that ends, so try again soon.
    broken,
  };

  struct Attachment {
    std::uint64_t position;
    base::SharedFd descriptor;
  };

  // As base::send_with() on the socket, without waiting.
  using Send = std::function<ssize_t(std::string_view bytes, const base::Fd* descriptor)>;

  FrameWriter() = default;
  // Goes on where another left off.
  FrameWriter(std::uint64_t written, std::string unwritten, std::deque<Attachment> attachments);

  void append(const google::protobuf::MessageLite& message, base::SharedFd descriptor = nullptr);
  Status flush(int socket);
  Status flush(int socket, const Send& send);

  // Both count bytes from the start of the stream.
  [[nodiscard]] std::uint64_t appended() const { return written_ + backlog(); }
  [[nodiscard]] std::uint64_t written() const { return written_; }
  [[nodiscard]] std::size_t backlog() const { return buffer_.size() - begin_; }
  [[nodiscard]] std::string_view unwritten() const { return std::string_view(buffer_).substr(begin_); }
  [[nodiscard]] const std::deque<Attachment>& attachments() const { return attachments_; }

 private:
  Status write_once(int socket, const Send& send);
  bool may_send_descriptor(int socket);

  std::string buffer_;
  std::size_t begin_ = 0;
  std::uint64_t written_ = 0;
  std::deque<Attachment> attachments_;
  std::size_t unread_descriptors_ = 0;
};

}  // namespace tensorbus::proto
