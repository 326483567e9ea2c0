#include "client/src/session/connection.h"

namespace tensorbus::detail {
namespace {

using namespace std::chrono_literals;

// While calls are being made the housekeeper looks in this often, and leaves the socket to the callers:
// a second thread woken by each message would slow them all.
constexpr auto busy_period = 10ms;
constexpr auto tick_period = 1s;
constexpr std::uint32_t idle_ticks_before_trim = 3;

}  // namespace

void Connection::start_housekeeper() {
  if (housekeeper_) return;
  try {
    housekeeper_ = std::make_unique<std::thread>(base::start_thread("tensorbus", [this] { keep_house(); }));
  } catch (const Error& failure) {
    lose(failure);
  }
}

void Connection::stop_housekeeper() {
  Lock held = lock();
  stopping_ = true;
  housekeeper_signal_.raise();
  held.unlock();
  if (housekeeper_) housekeeper_->join();
}

void Connection::note_chore() {
  in_use_ = true;
  if (housekeeper_parked_) housekeeper_signal_.raise();
}

void Connection::keep_house() {
  Lock held = lock();
  while (!stopping_ && !lost_) {
    queue_releases();
    read_events();
    trim_when_due(held);
    if (stopping_ || lost_) break;

    const bool busy = std::exchange(in_use_, false) || Clock::now() < trim_at_once_until_;
    const bool listening = !busy || watched_endpoints_ > 0 || transport_->has_backlog();
    const Clock::time_point next_trim = may_have_idle_memory() ? next_tick_ : never;
    housekeeper_parked_ = !busy;
    sleep(held, housekeeper_signal_, listening, busy ? Clock::now() + busy_period : next_trim);
    housekeeper_parked_ = false;
  }

  // Callers may still need the segments, for replies that came before the loss.
  while (!stopping_ && !calls_.empty()) sleep(held, housekeeper_signal_, false, Clock::now() + busy_period);
  if (stopping_) return;
  trim(held, 0);
  ledger_.remove_all_segments();
}

bool Connection::may_have_idle_memory() const {
  return arena_.may_have_idle_pieces() || device_arena_.has_empty_segments();
}

void Connection::trim_when_due(Lock& lock) {
  if (!may_have_idle_memory()) return;
  const Clock::time_point now = Clock::now();
  if (now < trim_at_once_until_) return trim(lock, 0);
  if (now < next_tick_) return;
  next_tick_ = now + tick_period;
  arena_.tick();
  device_arena_.tick();
  trim(lock, idle_ticks_before_trim);
}

void Connection::trim(Lock& lock, std::uint32_t idle_ticks) {
  for (const proto::SegmentId idle : device_arena_.take_idle(idle_ticks)) {
    ledger_.remove_segment(idle);
    disown(idle);
  }
  std::vector<std::pair<Arena::IdlePieces, std::shared_ptr<const Mapping>>> runs;
  for (const Arena::IdlePieces& idle : arena_.take_idle(idle_ticks))
    runs.emplace_back(idle, ledger_.mapping(idle.segment));
  for (const auto& [idle, mapping] : runs) {
    lock.unlock();
    const bool punched = mapping->punch(idle.pieces);
    lock.lock();
    if (!arena_.has(idle.segment))
      continue;  // The broker has crashed, and its successor has nothing to surrender.
    if (!punched) {
      arena_.give_back({idle.segment, idle.pieces.offset(), idle.pieces.bytes()});
      continue;
    }
    wire::Request request;
    request.mutable_surrender()->set_segment(idle.segment);
    request.mutable_surrender()->set_first(idle.pieces.first);
    request.mutable_surrender()->set_count(idle.pieces.count);
    notify(request);
    arena_.retire(idle);
  }
}

}  // namespace tensorbus::detail
