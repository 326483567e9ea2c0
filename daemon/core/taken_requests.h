#pragma once

#include <array>
#include <map>
#include <ranges>

#include "daemon/core/recorder.h"
#include "proto/envelope.h"

namespace tensorbus::core {

// How the calls of one service have ended, since this broker started.
struct CallTally {
  // The upper bounds of `by_latency`, in seconds. Its last count has none.
  static constexpr std::array latency_bounds{1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                             0.1,  0.3,  1.0,  3.0,  10.0, 30.0};

  std::uint64_t answered = 0;
  std::uint64_t remote_errors = 0;
  std::uint64_t workers_lost = 0;
  std::uint64_t cancelled = 0;
  std::array<std::uint64_t, latency_bounds.size() + 1> by_latency{};  // Of the answered ones.
  double total_seconds = 0;

  // For an envelope that ends its call.
  void count(const proto::Envelope& last);
};

// The requests of one service that workers have. Each stays until its worker has ended it or has gone, even
// if nobody waits for it any more. So the broker knows every answer that can still come.
class TakenRequests {
 public:
  struct Taken {
    PeerId worker;
    bool is_cancelled = false;
  };

  // `route` is the journal's name for the service.
  TakenRequests(std::uint64_t route, Outbox& outbox, Recorder& recorder)
      : route_(route), outbox_(outbox), recorder_(recorder) {}

  void add(proto::CallKey call, Taken taken);
  // Tells its worker. False unless a worker has it, and it was not cancelled before.
  bool cancel(proto::CallKey call);
  void end(proto::CallKey call);

  // Null unless this worker has it.
  [[nodiscard]] const Taken* find(proto::CallKey call, PeerId worker) const;
  [[nodiscard]] const std::map<proto::CallKey, Taken>& all() const { return all_; }
  [[nodiscard]] auto between(proto::CallKey first, proto::CallKey last) const {
    return std::ranges::subrange(all_.lower_bound(first), all_.upper_bound(last));
  }

  void save(Recorder& recorder) const;

 private:
  void record(Recorder& recorder, proto::CallKey call, const Taken& taken) const;

  std::uint64_t route_;
  Outbox& outbox_;
  Recorder& recorder_;
  std::map<proto::CallKey, Taken> all_;
};

}  // namespace tensorbus::core
