#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/core/storages.h"
#include "daemon/journal/contents.h"
#include "daemon/journal/gatherer.h"
#include "proto/frames.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::server {

// One client's connection: what it has sent, and what it has yet to be sent. It makes no system call itself.
//
// Its input is read twice. It is first peeked at and handled, and is consumed only once the journal has what
// came of it. So after a crash, each request has either taken effect or is still in the socket.
class Session {
 public:
  // Values taken from a queue, whose reply has not all reached the socket.
  struct Undelivered {
    proto::HandleId source;
    std::vector<core::SharedBundle> bundles;
    std::uint64_t reply_end;
  };
  struct Input {
    std::string_view payload;  // Valid until the next peek().
    base::SharedFd descriptor;
  };
  // What the next Fork hands to the child.
  struct ForChild {
    std::vector<core::Hold> storages;
    std::string table;  // The same, as records.
    base::SharedFd mark;
  };
  using Peek = std::function<ssize_t(std::span<char> space, std::deque<base::SharedFd>& descriptors)>;

  // It adds its peer to `changed` when it has something to record.
  Session(core::PeerId peer, base::SharedFd socket, journal::Gatherer& recorder,
          std::vector<core::PeerId>& changed);

  [[nodiscard]] core::PeerId peer() const { return peer_; }
  [[nodiscard]] int socket() const { return socket_->get(); }

  // ---- Input ----

  // As FrameReader::fill(). All that was peeked at before must have been consumed.
  std::optional<std::size_t> peek(const Peek& look, std::size_t most_bytes);
  // Throws ProtocolError.
  std::optional<Input> next_input();
  // Drops all input, and returns the descriptors that were in it.
  std::deque<base::SharedFd> skip_input();
  [[nodiscard]] std::string_view unread() const { return reader_.unread(); }
  [[nodiscard]] std::uint64_t consumed() const { return consumed_; }
  [[nodiscard]] std::uint64_t unconsumed() const { return read_ - consumed_; }
  void note_consumed(std::uint64_t bytes);

  // ---- Calls ----

  // Throws ProtocolError unless ids increase.
  void begin_call(proto::RequestId id);
  // Returns a number that stands for this request in every broker. Throws ProtocolError if too many of them
  // have died with it in hand.
  std::uint64_t begin_handling(const wire::Request& request);
  // A call that has not been answered by now is kept until it is, so that the next broker can handle it
  // again.
  void end_handling(wire::Request& request, core::Time since);
  // The same for a call that is put off before it is handled.
  void put_off(wire::Request& request, core::Time since);
  // A Receive may still be put off when its cancellation comes, and must not begin to wait afterwards.
  void forbid_wait(proto::RequestId id);
  std::pair<wire::Request, core::Time> take_put_off(proto::RequestId id);
  [[nodiscard]] std::size_t open_calls() const { return open_calls_; }

  void add_for_child(std::vector<core::Hold> storages, std::string_view table, const base::SharedFd& mark);
  ForChild take_for_child();

  // ---- Output ----

  // These only queue. A backlog that grows too long is dropped, and the client is then `expelled`.
  void send(const wire::Event& event, base::SharedFd descriptor = nullptr);
  void send_reply(const wire::Event& event, const core::Delivery& delivery = {});
  // Returns true once there is enough freed memory to be worth a wake-up.
  bool note_freed(const proto::StorageSpec& storage);

  // All that is queued must have been recorded.
  proto::FrameWriter::Status flush(const proto::FrameWriter::Send& write);
  [[nodiscard]] std::uint64_t written() const { return writer_ ? writer_->written() : 0; }
  // Output goes nowhere from now on.
  void stop_writing();
  [[nodiscard]] std::size_t backlog() const { return writer_ ? writer_->backlog() : 0; }
  // The newest first, so that putting each at the front of its queue restores their order.
  std::optional<Undelivered> take_undelivered();

  // ---- The journal ----

  // Whoever sets a flag below outside of a request must call this.
  void note_change();
  void record_changes();
  // All changes must have been recorded.
  void save(journal::Gatherer& recorder) const;
  // Its waiting calls count as put off.
  void restore(core::Restorer& restorer, journal::Contents& contents);

  bool greeted = false;
  // Its parent made the socket, so the kernel's record of the socket's process is the parent's.
  bool is_from_fork = false;
  // It broke the protocol. It keeps its holds until it hangs up, so its tensors stay whole.
  bool expelled = false;

 private:
  struct WaitingCall {
    core::Time since;
    wire::Request request;
  };
  // How much of each stream and list the journal has.
  struct Recorded {
    std::uint64_t read = 0;
    std::uint64_t appended = 0;
    std::uint64_t deliveries = 0;
    std::size_t for_child = 0;
  };

  void send_freed();
  void record(journal::Gatherer& recorder, const Recorded& known) const;
  // With no call, that it no longer waits.
  void record_call(journal::Gatherer& recorder, proto::RequestId id, const WaitingCall* call) const;
  void restore_output(core::Restorer& restorer, journal::Session& saved);

  core::PeerId peer_;
  base::SharedFd socket_;
  journal::Gatherer& recorder_;
  std::vector<core::PeerId>& changed_;
  bool has_changed_ = false;
  Recorded recorded_;

  proto::FrameReader reader_;
  std::deque<base::SharedFd> unhandled_files_;  // In step with the reader's, which are empty.
  // Consuming them in the socket must not be their last close, which can take long.
  std::vector<base::SharedFd> unconsumed_files_;
  std::uint64_t read_ = 0;
  std::uint64_t consumed_ = 0;

  proto::RequestId last_call_ = 0;
  std::size_t open_calls_ = 0;
  proto::RequestId in_hand_ = 0;
  bool has_suspect_in_hand_ = false;
  std::map<proto::RequestId, WaitingCall> waiting_;
  std::uint64_t suspect_ = 0;
  std::uint64_t faults_ = 0;
  ForChild for_child_;

  std::optional<proto::FrameWriter> writer_{std::in_place};
  wire::Event freed_;
  std::uint64_t freed_bytes_ = 0;  // Since the last flush.
  std::deque<Undelivered> undelivered_;
  std::uint64_t deliveries_ = 0;  // All that have been put there.
};

}  // namespace tensorbus::server
