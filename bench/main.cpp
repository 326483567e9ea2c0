// Usage: tensorbus_bench [messages | copies | attach | storages | idle | neighbours | restarts]...
#include <algorithm>
#include <iostream>
#include <span>

#include "bench/measure.h"
#include "tests/support/child.h"

int main(int argc, char** argv) try {
  namespace bench = tensorbus::bench;
  if (const auto status = tensorbus::testing::Child::run_if_spawned(argc, argv)) return *status;

  using Group = std::pair<std::string_view, void (*)()>;
  const std::vector<Group> all{{"messages", bench::round_trips_and_streams},
                               {"copies", bench::copies},
                               {"attach", bench::attaching},
                               {"storages", bench::many_storages},
                               {"idle", bench::idling},
                               {"neighbours", bench::neighbours},
                               {"restarts", bench::restarts}};
  std::vector<Group> chosen;
  for (const std::string_view word : std::span(argv + 1, argv + argc)) {
    const auto group = std::ranges::find(all, word, &Group::first);
    if (group == all.end())
      throw std::runtime_error(
          "the groups are messages, copies, attach, storages, idle, neighbours and restarts");
    chosen.push_back(*group);
  }
  bench::print_header();
  for (const auto& [name, run] : chosen.empty() ? all : chosen) run();
} catch (const std::exception& failure) {
  std::cerr << "tensorbus_bench: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
