#include "bench/measure.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <fmt/format.h>

namespace tensorbus::bench {
namespace {

std::string describe(Duration time) {
  const double microseconds = std::chrono::duration<double, std::micro>(time).count();
  return microseconds < 1000 ? fmt::format("{:.1f} µs", microseconds)
                             : fmt::format("{:.1f} ms", microseconds / 1000);
}

void print_cells(std::string_view work, std::string_view median, std::string_view p99, std::string_view cpu,
                 std::string_view median_ratio, std::string_view p99_ratio, std::string_view target) {
  fmt::print("| {:58} | {:>10} | {:>9} | {:>9} | {:>6} | {:>6} | {:18} |\n", work, median, p99, cpu,
             median_ratio, p99_ratio, target);
  std::ignore = std::fflush(stdout);
}

std::string describe_cpu(const Contender& contender) {
  return contender.cpu_by_turn ? describe(Contender{"", nullptr, *contender.cpu_by_turn}.median()) : "";
}

std::string verdict(std::string_view target, bool met) {
  return fmt::format("{}: {}", target, met ? "met" : "MISSED");
}

}  // namespace

Duration Contender::percentile(double fraction) const {
  Samples sorted = samples;
  std::ranges::sort(sorted);
  return sorted.at(static_cast<std::size_t>(std::ceil(fraction * static_cast<double>(sorted.size()))) - 1);
}

Duration cpu_time_of(const std::vector<pid_t>& processes) {
  Duration total{};
  for (const pid_t process : processes) {
    clockid_t clock = 0;
    timespec used{};
    if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &used) != 0)
      throw std::runtime_error("cannot read a process's CPU time");
    total += std::chrono::seconds(used.tv_sec) + Duration(used.tv_nsec);
  }
  return total;
}

std::function<Samples()> repeat(int times, std::function<void()> work) {
  return [times, work = std::move(work)] {
    Samples samples;
    samples.reserve(static_cast<std::size_t>(times));
    while (std::ssize(samples) < times) samples.push_back(time_of(work));
    return samples;
  };
}

void interleave(const std::vector<Contender*>& contenders, int rounds) {
  std::vector<Contender*> order = contenders;
  std::mt19937 random(1);
  for (int round = 0; round <= rounds; ++round) {
    std::shuffle(order.begin(), order.end(), random);
    for (Contender* contender : order) {
      const Samples turn = contender->take_turn();
      if (round > 0) contender->samples.insert(contender->samples.end(), turn.begin(), turn.end());
    }
  }
}

double ratio(Duration numerator, Duration denominator) {
  return static_cast<double>(numerator.count()) / static_cast<double>(denominator.count());
}

void print_header() {
  print_cells("Work", "Median", "p99", "CPU", "Ratio", "at p99", "Target");
  print_cells("---", "---:", "---:", "---:", "---:", "---:", "---");
}

void print_baseline(const Contender& baseline) {
  print_cells("**" + baseline.name + "**", describe(baseline.median()), describe(baseline.percentile(0.99)),
              describe_cpu(baseline), "1", "1", "");
}

void print_row(const Contender& contender, const Contender& baseline, std::optional<double> most) {
  const double at_median = ratio(contender.median(), baseline.median());
  print_cells(contender.name, describe(contender.median()), describe(contender.percentile(0.99)),
              describe_cpu(contender), fmt::format("{:.2f}", at_median),
              fmt::format("{:.2f}", ratio(contender.percentile(0.99), baseline.percentile(0.99))),
              most ? verdict(fmt::format("≤ {}", *most), at_median <= *most) : "");
}

void print_figure(std::string_view work, std::string_view figure, std::string_view target, bool met) {
  print_cells(work, figure, "", "", "", "", target.empty() ? "" : verdict(target, met));
}

}  // namespace tensorbus::bench
