#pragma once

#include <filesystem>
#include <optional>

#include "proto/frames.h"
#include "proto/ids.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::testing {

// Speaks the wire protocol, well or badly, with none of the library's care.
class RawClient {
 public:
  explicit RawClient(const std::filesystem::path& socket, bool greet = true);

  void send_bytes(std::string_view bytes) const;
  void notify(const wire::Request& request, base::SharedFd descriptor = nullptr);
  // It goes with the next request.
  void queue(const wire::Request& notice) { writer_.append(notice); }
  // Queues a call, and writes what the socket takes. False if that is not everything.
  bool try_post(wire::Request request, base::SharedFd descriptor = nullptr);
  wire::Reply call(wire::Request request, base::SharedFd descriptor = nullptr);
  // Nothing at the end of the stream.
  std::optional<wire::Event> next_event();
  // Reads to the end of the stream, and returns the reason that the broker gave.
  std::string farewell();

  // A segment of two pieces, the first of them reserved.
  proto::SegmentId add_segment();
  // The handle is 1.
  void open_channel(const std::string& name);

  [[nodiscard]] int socket() const { return socket_.get(); }

 private:
  void flush();

  base::Fd socket_;
  proto::FrameReader reader_;
  proto::FrameWriter writer_;
  proto::RequestId last_id_ = 0;
};

// One float32 view of one storage.
wire::Bundle bundle_of(const proto::StorageSpec& storage, const std::vector<std::int64_t>& shape,
                       const std::vector<std::int64_t>& strides, std::int64_t offset = 0);

}  // namespace tensorbus::testing
