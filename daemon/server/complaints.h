#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "daemon/core/outbox.h"

namespace tensorbus::server {

enum class Trouble : std::uint8_t { turned_away, expelled, lost_fork, out_of_memory, journal };

// In the order of Trouble.
inline constexpr std::array trouble_names{"turned_away", "expelled", "lost_fork", "out_of_memory", "journal"};

// The warnings that clients can cause. Of each kind only the first few in a period are logged, and then a
// count.
class Complaints {
 public:
  Complaints() = default;
  Complaints(const Complaints&) = delete;
  Complaints& operator=(const Complaints&) = delete;
  ~Complaints() { advance(core::Time::max()); }

  void make(Trouble trouble, std::string_view message);
  void advance(core::Time now);
  // Nothing unless there is a count to log.
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  using Counts = std::array<std::uint64_t, trouble_names.size()>;
  [[nodiscard]] const Counts& totals() const { return totals_; }

 private:
  Counts totals_{};
  Counts in_period_{};
  std::optional<core::Time> period_end_;
};

}  // namespace tensorbus::server
