#pragma once

#include <map>
#include <optional>
#include <ranges>

#include "daemon/core/queue.h"

namespace tensorbus::core {

// The values of one channel that receivers have taken on loan.
class Leases {
 public:
  // The handle, and the Receive that brought the value.
  using Key = std::pair<HandleKey, proto::RequestId>;
  struct Lease {
    Queue::Entry value;
    std::uint32_t most_attempts;
  };

  explicit Leases(Recorder& recorder) : recorder_(recorder) {}

  void add(Key key, Lease lease);
  // Nothing if there is no such lease.
  std::optional<Lease> end(Key key);
  void clear();

  [[nodiscard]] const std::map<Key, Lease>& all() const { return all_; }
  // The oldest first.
  [[nodiscard]] auto of(HandleKey handle) const {
    return std::ranges::subrange(all_.lower_bound({handle, 0}), all_.upper_bound({handle, UINT64_MAX}));
  }

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer, const records::Lease& saved);

 private:
  // With no lease, that it has ended.
  static void record(Recorder& recorder, Key key, const Lease* lease);

  Recorder& recorder_;
  std::map<Key, Lease> all_;
};

}  // namespace tensorbus::core
