#include "daemon/server/complaints.h"

#include <algorithm>

#include <spdlog/spdlog.h>

namespace tensorbus::server {
namespace {

constexpr std::uint64_t most_in_a_period = 5;
constexpr std::chrono::seconds log_period{60};

}  // namespace

void Complaints::make(Trouble trouble, std::string_view message) {
  const core::Time now = std::chrono::steady_clock::now();
  advance(now);
  if (!period_end_) period_end_ = now + log_period;
  const auto kind = static_cast<std::size_t>(trouble);
  ++totals_.at(kind);
  if (++in_period_.at(kind) <= most_in_a_period) spdlog::warn("{}: {}", trouble_names.at(kind), message);
}

void Complaints::advance(core::Time now) {
  if (!period_end_ || now < *period_end_) return;
  for (std::size_t kind = 0; kind < in_period_.size(); ++kind) {
    if (in_period_.at(kind) > most_in_a_period)
      spdlog::warn("{}: {} more were not logged", trouble_names.at(kind),
                   in_period_.at(kind) - most_in_a_period);
  }
  in_period_ = {};
  period_end_.reset();
}

std::optional<core::Time> Complaints::next_deadline() const {
  return period_end_ && std::ranges::max(in_period_) > most_in_a_period ? period_end_ : std::nullopt;
}

}  // namespace tensorbus::server
