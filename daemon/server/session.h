#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/core/storages.h"
#include "proto/frames.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::server {

// One client's connection: what it has sent, and what it has yet to be sent.
class Session {
 public:
  // Values taken from a queue, whose reply has not all reached the socket.
  struct Undelivered {
    proto::HandleId source;
    std::vector<core::SharedBundle> bundles;
    std::uint64_t reply_end;
  };

  Session(core::PeerId peer, base::SharedFd socket) : peer_(peer), socket_(std::move(socket)) {}

  [[nodiscard]] core::PeerId peer() const { return peer_; }
  [[nodiscard]] int socket() const { return socket_->get(); }
  proto::FrameReader& reader() { return reader_; }

  // Throws ProtocolError unless ids increase.
  void begin_call(proto::RequestId id);
  // A call that is not answered between these two is kept until it is, so that an upgrade can handle it
  // again.
  void begin_handling(const wire::Request& request) { in_hand_ = request.id(); }
  void end_handling(wire::Request& request, core::Time now);
  // The same for a call that is put off before it is handled.
  void put_off(wire::Request& request, core::Time now) {
    const proto::RequestId id = request.id();
    waiting_.emplace(id, WaitingCall{now, std::move(request)});
  }
  wire::Request take_put_off(proto::RequestId id) { return std::move(waiting_.extract(id).mapped().request); }
  [[nodiscard]] std::size_t open_calls() const { return open_calls_; }

  // These only queue.
  void send(const wire::Event& event, base::SharedFd descriptor = nullptr);
  void send_reply(const wire::Event& event, const core::Delivery& delivery = {});
  // Returns true once there is enough freed memory to be worth a wake-up.
  bool note_freed(const proto::StorageSpec& storage);

  proto::FrameWriter::Status flush();
  // Output goes nowhere from now on.
  void stop_writing();
  [[nodiscard]] std::size_t backlog() const { return writer_ ? writer_->backlog() : 0; }
  // The newest first, so that putting each at the front of its queue restores their order.
  std::optional<Undelivered> take_undelivered();

  // `name_of` gives the name under which the next broker finds a descriptor, and `file_named` finds it there.
  void save(core::Saver& saver, const std::function<std::string(const base::Fd&)>& name_of);
  void restore(journal::Session& saved, core::Restorer& restorer,
               const std::function<base::SharedFd(const std::string&)>& file_named);

  bool greeted = false;
  // Its parent made the socket, so the kernel's record of the socket's process is the parent's.
  bool is_from_fork = false;
  // It broke the protocol. It keeps its holds until it hangs up, so its tensors stay whole.
  bool expelled = false;
  std::vector<core::Hold> inherited;

 private:
  struct WaitingCall {
    core::Time since;
    wire::Request request;
  };

  void send_freed();

  core::PeerId peer_;
  base::SharedFd socket_;
  proto::FrameReader reader_;
  std::optional<proto::FrameWriter> writer_{std::in_place};
  proto::RequestId last_call_ = 0;
  std::size_t open_calls_ = 0;
  proto::RequestId in_hand_ = 0;
  std::map<proto::RequestId, WaitingCall> waiting_;
  wire::Event freed_;
  std::uint64_t freed_bytes_ = 0;
  std::deque<Undelivered> undelivered_;
};

}  // namespace tensorbus::server
