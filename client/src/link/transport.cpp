#include "client/src/link/transport.h"

#include "base/unix_socket.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

using Status = proto::FrameWriter::Status;

std::uint64_t Transport::queue(const wire::Request& request, base::SharedFd descriptor) {
  writer_.append(request, std::move(descriptor));
  return writer_.appended();
}

void Transport::send_queued() {
  if (!is_suspended_) status_ = writer_.flush(socket_.get());
}

std::optional<std::size_t> Transport::receive(const EventHandler& handle) {
  const std::optional<std::size_t> bytes = reader_.fill(socket_.get());
  received_ += bytes.value_or(0);
  wire::Event event;
  while (std::optional<proto::Frame> frame = reader_.next()) {
    if (!event.ParseFromArray(frame->payload.data(), static_cast<int>(frame->payload.size()))) {
      throw proto::ProtocolError("a frame is not an event");
    }
    handle(event, std::move(frame->descriptor));
  }
  return bytes;
}

bool Transport::is_hung_up() const { return (base::poll_for(socket_.get(), 0) & POLLHUP) != 0; }

pollfd Transport::interest() const {
  if (is_suspended_) return {-1, 0, 0};
  return {socket_.get(), static_cast<short>(status_ == Status::socket_full ? POLLIN | POLLOUT : POLLIN), 0};
}

}  // namespace tensorbus::detail
