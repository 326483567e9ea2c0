#include "tests/support/raw_client.h"

#include <poll.h>
#include <sys/socket.h>

#include <tensorbus/dtype.h>

#include "base/unix_socket.h"
#include "proto/bundle.h"
#include "proto/limits.h"
#include "proto/segment_file.h"
#include "tests/support/process.h"

namespace tensorbus::testing {

using Status = proto::FrameWriter::Status;

RawClient::RawClient(const std::filesystem::path& socket, bool greet)
    : socket_(base::connect_if_listening(socket)) {
  wire::Request hello;
  hello.mutable_hello()->set_version(proto::protocol_version);
  hello.mutable_hello()->set_features(proto::required_features);
  if (greet) call(hello);
}

void RawClient::send_bytes(std::string_view bytes) const {
  send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

void RawClient::notify(const wire::Request& request, base::SharedFd descriptor) {
  writer_.append(request, std::move(descriptor));
  flush();
}

void RawClient::flush() {
  while (writer_.flush(socket()) != Status::broken && writer_.backlog() > 0) {
    pollfd writable{socket(), POLLOUT, 0};
    poll(&writable, 1, -1);
  }
}

bool RawClient::try_post(wire::Request request, base::SharedFd descriptor) {
  request.set_id(++last_id_);
  writer_.append(request, std::move(descriptor));
  return writer_.flush(socket()) == Status::done;
}

wire::Reply RawClient::call(wire::Request request, base::SharedFd descriptor) {
  try_post(std::move(request), std::move(descriptor));
  flush();
  while (const auto event = next_event()) {
    if (event->reply().id() == last_id_) return event->reply();
    if (event->has_farewell()) throw std::runtime_error(event->farewell().message());
  }
  throw std::runtime_error("the broker hung up");
}

std::optional<wire::Event> RawClient::next_event() {
  while (true) {
    if (const auto frame = reader_.next()) {
      wire::Event event;
      event.ParseFromString(std::string(frame->payload));
      return event;
    }
    await_readable(socket(), "the broker");
    if (!reader_.fill(socket())) return std::nullopt;
  }
}

std::string RawClient::farewell() {
  std::string reason;
  while (const auto event = next_event()) reason += event->farewell().message();
  return reason;
}

proto::SegmentId RawClient::add_segment() {
  wire::Request request;
  request.mutable_add_segment();
  auto file = std::make_shared<base::Fd>(
      proto::create_segment_file(2 * proto::piece_bytes, proto::SegmentState::writable));
  const proto::SegmentId id = call(request, std::move(file)).number();
  request.mutable_reserve()->set_segment(id);
  request.mutable_reserve()->set_count(1);
  call(request);
  return id;
}

void RawClient::open_channel(const std::string& name) {
  wire::Request request;
  request.mutable_open()->set_handle(1);
  request.mutable_open()->set_name(name);
  call(request);
}

wire::Bundle bundle_of(const proto::StorageSpec& storage, const std::vector<std::int64_t>& shape,
                       const std::vector<std::int64_t>& strides, std::int64_t offset) {
  wire::Node node;
  node.set_kind(wire::Node::TENSOR);
  node.set_dtype(static_cast<std::uint32_t>(DType::float32));
  node.mutable_shape()->Add(shape.begin(), shape.end());
  node.mutable_strides()->Add(strides.begin(), strides.end());
  node.set_offset(offset);
  wire::Bundle bundle;
  proto::append_storage(*bundle.mutable_storages(), storage);
  proto::append_record(*bundle.mutable_nodes(), node);
  return bundle;
}

}  // namespace tensorbus::testing
