#include "client/src/link/transport.h"

#include <utility>

#include "proto/protocol_error.h"

namespace tensorbus::detail {

using Status = proto::FrameWriter::Status;

// The check is a system call. One serves a whole turn with the mutex, since no code of the program runs in
// that.
int Transport::socket() const {
  if (std::exchange(checked_in_turn_, mutex_.turn()) != mutex_.turn()) checked_socket_ = socket_.get();
  return checked_socket_;
}

std::uint64_t Transport::queue(const wire::Request& request, base::SharedFd descriptor) {
  writer_.append(request, std::move(descriptor));
  return writer_.appended();
}

void Transport::send_queued() { status_ = writer_.flush(socket()); }

std::optional<std::size_t> Transport::receive(const EventHandler& handle) {
  const std::optional<std::size_t> bytes = reader_.fill(socket());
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

pollfd Transport::interest() const {
  return {socket(), static_cast<short>(status_ == Status::socket_full ? POLLIN | POLLOUT : POLLIN), 0};
}

}  // namespace tensorbus::detail
