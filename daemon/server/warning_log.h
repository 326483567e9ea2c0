#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "daemon/core/outbox.h"

namespace tensorbus::server {

enum class WarningKind : std::uint8_t {
  turned_away,
  expelled,
  lost_fork,
  out_of_memory,
  journal,
  damaged_board,
  failed_job
};

// In the order of WarningKind.
inline constexpr std::array warning_names{"turned_away", "expelled",      "lost_fork", "out_of_memory",
                                          "journal",     "damaged_board", "failed_job"};

// The warnings that clients can cause. Of each kind only the first few in a period are logged, and then a
// count.
class WarningLog {
 public:
  WarningLog() = default;
  WarningLog(const WarningLog&) = delete;
  WarningLog& operator=(const WarningLog&) = delete;
  ~WarningLog() { advance(core::Time::max()); }

  void add(WarningKind kind, std::string_view message);
  void advance(core::Time now);
  // Nothing unless there is a count to log.
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  using Counts = std::array<std::uint64_t, warning_names.size()>;
  [[nodiscard]] const Counts& totals() const { return totals_; }

 private:
  Counts totals_{};
  Counts in_period_{};
  std::optional<core::Time> period_end_;
};

}  // namespace tensorbus::server
