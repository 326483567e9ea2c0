#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/child.h"

namespace tensorbus::bench {

using Duration = std::chrono::nanoseconds;
using Samples = std::vector<Duration>;

template <typename Work>
Duration time_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::steady_clock::now() - start;
}

struct Contender {
  std::string name;
  std::function<Samples()> take_turn;
  Samples samples{};
  // The CPU time for one sample, of all the processes that work for it. Null if that is not measured.
  std::shared_ptr<Samples> cpu_by_turn{};

  [[nodiscard]] Duration percentile(double fraction) const;
  [[nodiscard]] Duration median() const { return percentile(0.5); }
};

Duration cpu_time_of(const std::vector<pid_t>& processes);

// A turn that times the work so many times.
std::function<Samples()> repeat(int times, std::function<void()> work);

// Where the scheduler puts the processes can move a time threefold, so contenders take short turns, in a
// shuffled order. The first round is not counted.
void interleave(const std::vector<Contender*>& contenders, int rounds);

double ratio(Duration numerator, Duration denominator);

// These print a Markdown table.
void print_header();
void print_baseline(const Contender& baseline);
// The ratios are of times, so lower is better.
void print_row(const Contender& contender, const Contender& baseline,
               std::optional<double> most = std::nullopt);
void print_figure(std::string_view work, std::string_view figure, std::string_view target, bool met);

// One function for each group of rows.
void round_trips_and_streams();
void copies();
void attaching();
void many_storages();
void idling();
void neighbours();
void restarts();

// Sends what comes on "ping" to "pong".
void echo(testing::Link& parent);

}  // namespace tensorbus::bench
