#include "daemon/server/warning_log.h"

#include <algorithm>

#include <spdlog/spdlog.h>

namespace tensorbus::server {
namespace {

constexpr std::uint64_t most_in_a_period = 5;
constexpr std::chrono::seconds log_period{60};

}  // namespace

void WarningLog::add(WarningKind kind, std::string_view message) {
  const core::Time now = std::chrono::steady_clock::now();
  advance(now);
  if (!period_end_) period_end_ = now + log_period;
  const auto index = static_cast<std::size_t>(kind);
  ++totals_.at(index);
  if (++in_period_.at(index) <= most_in_a_period) spdlog::warn("{}: {}", warning_names.at(index), message);
}

void WarningLog::advance(core::Time now) {
  if (!period_end_ || now < *period_end_) return;
  for (std::size_t kind = 0; kind < in_period_.size(); ++kind) {
    if (in_period_.at(kind) > most_in_a_period)
      spdlog::warn("{}: {} more were not logged", warning_names.at(kind),
                   in_period_.at(kind) - most_in_a_period);
  }
  in_period_ = {};
  period_end_.reset();
}

std::optional<core::Time> WarningLog::next_deadline() const {
  return period_end_ && std::ranges::max(in_period_) > most_in_a_period ? period_end_ : std::nullopt;
}

}  // namespace tensorbus::server
