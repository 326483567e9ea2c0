#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "client/src/lanes/seat.h"
#include "client/src/link/yielder.h"
#include "client/src/memory/memory.h"
#include "client/src/routes/handles.h"

namespace tensorbus::detail {

// Decides, for all of this process's handles to one channel, when a value goes by the board and when by the
// socket, and keeps their order across the two. Whatever is unusual is left to the socket.
class BoardUser : public std::enable_shared_from_this<BoardUser> {
 public:
  // It is offered a copy of the next value, and `take`, which it calls once it knows that it can use that.
  // Returns whether it has the value.
  using Taker = std::function<bool(const proto::LaneEntry& copy, const std::function<bool()>& take)>;

  // It asks for a lane or a seat after so many values.
  BoardUser(Memory& memory, std::uint32_t after_values)
      : memory_(memory), link_(memory.link), after_values_(after_values) {}

  // These three return false if the call has to go by the socket, and throw as that would.
  bool send(Handle& handle, const wire::Bundle& bundle, std::span<const SharedStorage> storages, Wait& wait)
      REQUIRES(connection_lock);
  bool await_room(Handle& handle, Wait& wait, std::size_t lines = 1) REQUIRES(connection_lock);
  // If the wait ends first, it returns true and has offered nothing.
  bool receive(Handle& handle, std::size_t most, Wait& wait, const Taker& taker) REQUIRES(connection_lock);

  // Call each under the same lock as its request is posted.
  void note_socket_send() REQUIRES(connection_lock);
  void note_socket_receive(const Handle& handle, wire::Receive& request) REQUIRES(connection_lock);
  void note_put_back() REQUIRES(connection_lock);

  // Whether a small value would go by the board at once.
  [[nodiscard]] bool has_room() REQUIRES(connection_lock) {
    return is_on_lane_ && seat_->look_for_room(1).finding == Seat::Sight::Finding::go;
  }

  void on_seat(const wire::Seat& place, const base::Fd& file) REQUIRES(connection_lock);
  void on_lane(const wire::Seat& sender, const base::Fd& file) REQUIRES(connection_lock);
  void on_board_gone(std::uint64_t board) REQUIRES(connection_lock);
  // Each wait then looks whether its handle is closed, or the connection lost.
  void wake_waits() REQUIRES(connection_lock);
  void after_fork_in_child() REQUIRES(connection_lock);

 private:
  void announce(const Handle& sender) REQUIRES(connection_lock);
  void announce_now() REQUIRES(connection_lock);
  void ask_for_lane(const Handle& handle, const Wait& wait) REQUIRES(connection_lock);
  void on_barrier(const wire::Reply& reply, std::uint64_t board, std::uint64_t socket_sends)
      REQUIRES(connection_lock);
  // It returns by `until`, and may return early. A signal may bring the wait's deadline forward.
  void await_change(const Seat::Sight& sight, proto::Bell& bell, Yielder& yielder, Wait& wait,
                    Clock::time_point until = never) REQUIRES(connection_lock);
  void leave_seat() REQUIRES(connection_lock);
  void give_up_credit(Handle& handle) REQUIRES(connection_lock);
  void keep_in_touch() REQUIRES(connection_lock);
  void nudge() REQUIRES(connection_lock);
  void throw_if_ended(const Handle& handle) const REQUIRES(connection_lock);

  Memory& memory_;
  Link& link_;
  const std::uint32_t after_values_;
  std::shared_ptr<Seat> seat_;  // A waiting thread has it too.
  proto::LaneEntry copy_;       // Its memory is reused.
  std::size_t waits_ = 0;
  Yielder for_values_;
  Yielder for_room_;

  // All that this process has sent by the socket is in the broker's queue, so the lane cannot overtake it.
  bool is_on_lane_ = false;
  bool is_asking_ = false;
  std::uint32_t unannounced_ = 0;
  bool announces_soon_ = false;
  std::optional<base::SharedPages> offered_lane_;
  std::uint64_t socket_sends_ = 0;
  std::uint32_t sends_until_asking_ = after_values_;
  std::uint32_t receives_until_asking_ = after_values_;
};

}  // namespace tensorbus::detail
