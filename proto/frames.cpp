#include "proto/frames.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstring>

#include <google/protobuf/message_lite.h>

#include "base/passing.h"
#include "proto/limits.h"
#include "proto/protocol_error.h"

namespace tensorbus::proto {
namespace {

constexpr std::size_t least_read_bytes = 16 << 10;
// A buffer that one large frame has grown past this is given back.
constexpr std::size_t most_kept_bytes = 1 << 20;

}  // namespace

HeaderSurvey survey_headers(std::string_view stream) {
  HeaderSurvey survey;
  for (FrameHeader header{}; stream.size() >= sizeof header;) {
    std::memcpy(&header, stream.data(), sizeof header);
    survey.descriptors += header.descriptors;
    stream.remove_prefix(std::min(stream.size(), sizeof header + header.payload_bytes));
  }
  survey.torn_header_bytes = stream.size();
  return survey;
}

FrameReader::FrameReader(std::string_view unread, std::deque<base::Fd> descriptors)
    : buffer_(unread.begin(), unread.end()), end_(unread.size()), descriptors_(std::move(descriptors)) {}

// The buffer grows with the bytes that have arrived, never with what a header claims.
void FrameReader::make_room() {
  if (begin_ == end_ && buffer_.size() > most_kept_bytes) buffer_ = std::vector<char>();
  if (begin_ > 0) {
    if (begin_ < end_) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  if (buffer_.size() - end_ < least_read_bytes) {
    buffer_.resize(std::max(2 * buffer_.size(), 4 * least_read_bytes));
  }
}

std::optional<std::size_t> FrameReader::fill(int socket, std::size_t most_bytes) {
  return fill(
      [socket](std::span<char> space, std::deque<base::Fd>& descriptors) {
        return base::receive_with(socket, space, descriptors);
      },
      most_bytes);
}

std::optional<std::size_t> FrameReader::fill(const Receive& receive, std::size_t most_bytes) {
  make_room();
  FrameHeader begun{};
  if (end_ >= sizeof begun) std::memcpy(&begun, buffer_.data(), sizeof begun);
  const std::size_t wanted = std::max<std::size_t>(most_bytes, begun.payload_bytes);
  const ssize_t count =
      receive({buffer_.data() + end_, std::min(buffer_.size() - end_, wanted)}, descriptors_);
  if (count < 0 && (errno == EAGAIN || errno == ENOMEM || errno == ENOBUFS)) return 0;
  if (count <= 0) return std::nullopt;
  end_ += static_cast<std::size_t>(count);
  return count;
}

std::optional<Frame> FrameReader::next() {
  if (descriptors_.size() > base::most_unread_descriptors)
    throw ProtocolError("descriptors came without frames");
  FrameHeader header{};
  if (end_ - begin_ < sizeof header) return std::nullopt;
  std::memcpy(&header, buffer_.data() + begin_, sizeof header);
  if (header.payload_bytes > max_frame_bytes) throw ProtocolError("a frame is too large");
  if (header.descriptors > std::min<std::size_t>(1, descriptors_.size())) {
    throw ProtocolError("a frame claims descriptors that did not come with it");
  }
  if (end_ - begin_ - sizeof header < header.payload_bytes) return std::nullopt;

  Frame frame{{buffer_.data() + begin_ + sizeof header, header.payload_bytes}, base::Fd()};
  begin_ += sizeof header + header.payload_bytes;
  if (header.descriptors == 1) {
    frame.descriptor = std::move(descriptors_.front());
    descriptors_.pop_front();
  }
  return frame;
}

FrameWriter::FrameWriter(std::uint64_t written, std::string unwritten, std::deque<Attachment> attachments)
    : buffer_(std::move(unwritten)),
      written_(written),
      attachments_(std::move(attachments)),
      unread_descriptors_(base::most_unread_descriptors) {}

void FrameWriter::append(const google::protobuf::MessageLite& message, base::SharedFd descriptor) {
  const FrameHeader header{static_cast<std::uint32_t>(message.ByteSizeLong()), descriptor ? 1U : 0U};
  const std::uint64_t position = appended();
  const std::size_t start = buffer_.size();
  buffer_.resize(start + sizeof header + header.payload_bytes);
  std::memcpy(buffer_.data() + start, &header, sizeof header);
  message.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(buffer_.data() + start) +
                                          sizeof header);
  if (descriptor) attachments_.push_back({position, std::move(descriptor)});
}

FrameWriter::Status FrameWriter::flush(int socket) {
  return flush(socket, [socket](std::string_view bytes, const base::Fd* descriptor) {
    return base::send_with(socket, bytes, descriptor, MSG_DONTWAIT);
  });
}

FrameWriter::Status FrameWriter::flush(int socket, const Send& send) {
  Status status = Status::done;
  while (backlog() > 0 && status == Status::done) status = write_once(socket, send);
  if (begin_ >= backlog()) buffer_.erase(0, std::exchange(begin_, 0));
  if (buffer_.empty() && buffer_.capacity() > most_kept_bytes) buffer_.shrink_to_fit();
  return status;
}

// Writes up to the next frame that has a descriptor, so that each goes with its own header.
FrameWriter::Status FrameWriter::write_once(int socket, const Send& send) {
  const bool attaching = !attachments_.empty() && attachments_.front().position == written_;
  if (attaching && !may_send_descriptor(socket)) return Status::postponed;
  const std::size_t later = attaching ? 1 : 0;
  const std::size_t bytes = later < attachments_.size() ? attachments_[later].position - written_ : backlog();
  const ssize_t count =
      send({buffer_.data() + begin_, bytes}, attaching ? attachments_.front().descriptor.get() : nullptr);
  if (count < 0) {
    if (errno == EAGAIN) return Status::socket_full;
    return errno == ETOOMANYREFS || errno == ENOBUFS || errno == ENOMEM ? Status::postponed : Status::broken;
  }
  if (attaching) {
    attachments_.pop_front();
    ++unread_descriptors_;
  }
  begin_ += static_cast<std::size_t>(count);
  written_ += static_cast<std::uint64_t>(count);
  return Status::done;
}

bool FrameWriter::may_send_descriptor(int socket) {
  int unread_bytes = 0;
  if (ioctl(socket, SIOCOUTQ, &unread_bytes) != 0 || unread_bytes == 0) unread_descriptors_ = 0;
  return unread_descriptors_ < base::most_unread_descriptors;
}

}  // namespace tensorbus::proto
