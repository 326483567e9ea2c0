#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <map>

#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/reports.h"

namespace tensorbus::cli {
namespace {

using Clock = std::chrono::steady_clock;
using base::describe_bytes;
using std::to_string;

struct Sample {
  explicit Sample(Bus& bus) : stats(bus.stats()), names(bus.names()), activity(bus.activity()) {}

  Stats stats;
  std::vector<NameInfo> names;
  Activity activity;
  Clock::time_point time = Clock::now();
};

template <typename Memory>
Row memory_row(const std::string& device, const Memory& memory) {
  constexpr std::uint64_t cells = 20;
  const std::uint64_t percent = 100 * memory.reserved_bytes / std::max<std::uint64_t>(memory.quota_bytes, 1);
  return {
      device,
      fmt::format("[{:{}}] {:3}%", std::string(std::min(percent * cells / 100, cells), '#'), cells, percent),
      describe_bytes(memory.live_bytes), describe_bytes(memory.reserved_bytes),
      describe_bytes(memory.quota_bytes)};
}

std::vector<Row> name_rows(std::vector<NameInfo> names) {
  std::ranges::stable_sort(names, std::greater<>(),
                           [](const NameInfo& info) { return info.bytes + info.device_bytes; });
  std::vector<Row> rows{{"NAME", "SIZE", "VERSION"}};
  for (const NameInfo& info : names)
    rows.push_back(
        {printable(info.name), describe_bytes(info.bytes + info.device_bytes), to_string(info.version)});
  return rows;
}

// Values a second, for each of the later sample's routes.
std::vector<double> rates_between(const Sample& before, const Sample& now) {
  std::map<std::uint64_t, std::uint64_t> sent_before;
  for (const RouteInfo& route : before.activity.routes) sent_before[route.serial] = route.sent;
  const double seconds = std::chrono::duration<double>(now.time - before.time).count();
  std::vector<double> rates;
  rates.reserve(now.activity.routes.size());
  for (const RouteInfo& route : now.activity.routes)
    rates.push_back(static_cast<double>(route.sent - sent_before[route.serial]) / seconds);
  return rates;
}

std::vector<Row> route_rows(const Sample& before, const Sample& now) {
  std::vector<Row> rows{{"QUEUE", "KIND", "DEPTH", "SENT/S", "SENT", "DROPPED", "HANDLES"}};
  const std::vector<double> rates = rates_between(before, now);
  for (auto rate = rates.begin(); const RouteInfo& route : now.activity.routes) {
    rows.push_back({printable(route.name), std::string(tensorbus::to_string(route.kind)), depth_of(route),
                    fmt::format("{:.1f}", *rate++), to_string(route.sent), to_string(route.dropped),
                    to_string(route.handles)});
  }
  return rows;
}

Json view_as_json(const Sample& before, const Sample& now) {
  Json view{{"stats", as_json(now.stats)},
            {"crashes", now.activity.crashes},
            {"names", Json::array()},
            {"queues", Json::array()},
            {"clients", Json::array()}};
  for (const NameInfo& name : now.names) view["names"].push_back(as_json(name));
  const std::vector<double> rates = rates_between(before, now);
  for (auto rate = rates.begin(); const RouteInfo& route : now.activity.routes)
    view["queues"].emplace_back(summary_as_json(route))["sent_per_second"] = *rate++;
  for (const ClientInfo& client : now.activity.clients)
    view["clients"].emplace_back(as_json(client))["bytes"] = client.bytes;
  return view;
}

// Each list is cut to its share of the lines. A short one leaves more for the others.
void fit(std::array<std::vector<Row>, 3>& lists, std::size_t lines) {
  std::array<std::vector<Row>*, 3> shortest_first{&lists.at(0), &lists.at(1), &lists.at(2)};
  std::ranges::sort(shortest_first, {}, [](const std::vector<Row>* rows) { return rows->size(); });
  for (std::size_t left = lists.size(); std::vector<Row> * rows : shortest_first) {
    const std::size_t share = std::max<std::size_t>(lines / left--, 3);
    if (rows->size() > share) {
      const std::size_t hidden = rows->size() - share + 1;
      rows->resize(share);
      rows->back() = {fmt::format("and {} more", hidden)};
    }
    lines -= std::min(lines, rows->size());
  }
}

std::vector<std::string> view_of(const Sample& before, const Sample& now, std::size_t height) {
  const Stats& stats = now.stats;
  std::vector<std::string> lines{
      fmt::format("clients {}  names {}  storages {}  segments {}  tickets {}  crashes {}", stats.clients,
                  stats.names, stats.storages, stats.segments, stats.tickets, now.activity.crashes)};
  const auto add = [&](const std::vector<Row>& rows) {
    lines.emplace_back();
    std::ranges::move(line_up(rows), std::back_inserter(lines));
  };
  std::vector<Row> memory{{"DEVICE", "USED", "LIVE", "RESERVED", "QUOTA"}, memory_row("cpu", stats)};
  for (const DeviceStats& device : stats.devices) memory.push_back(memory_row(device.uuid, device));
  add(memory);

  std::array<std::vector<Row>, 3> lists{
      name_rows(now.names), route_rows(before, now), {{"CLIENT", "USER", "HOLDS"}}};
  for (const ClientInfo& client : now.activity.clients)
    lists[2].push_back({client.description, printable(user_of(client)), describe_bytes(client.bytes)});
  fit(lists, height - std::min(height, lines.size() + lists.size()));
  std::ranges::for_each(lists, add);
  return lines;
}

termios keys_before{};
bool has_keys = false;

// Safe in a signal handler.
void restore_terminal() {
  constexpr std::string_view wrap_and_first_screen = "\033[?7h\033[?1049l";
  std::ignore = write(STDOUT_FILENO, wrap_and_first_screen.data(), wrap_and_first_screen.size());
  if (has_keys) tcsetattr(STDIN_FILENO, TCSANOW, &keys_before);
}

// A handler, because a call to a stopped broker does not end on a signal.
extern "C" void leave_screen(int /*signal*/) {
  restore_terminal();
  _exit(EXIT_SUCCESS);
}

// The terminal's second screen, with no wrapping, and keys that need no Enter.
class Screen {
 public:
  Screen() {
    has_keys = tcgetattr(STDIN_FILENO, &keys_before) == 0;
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::ignore = std::signal(signal, leave_screen);
    termios keys = keys_before;
    keys.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    keys.c_cc[VSUSP] = _POSIX_VDISABLE;
    if (has_keys) tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    fmt::print("\033[?1049h\033[?7l");
  }
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() { restore_terminal(); }
};

std::size_t screen_height() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 ? size.ws_row : 24;
}

// False if the user has quit.
bool pause_for(std::chrono::milliseconds interval) {
  pollfd keyboard{has_keys ? STDIN_FILENO : -1, POLLIN, 0};
  char key = 0;
  return poll(&keyboard, 1, static_cast<int>(interval.count())) <= 0 ||
         (read(STDIN_FILENO, &key, 1) == 1 && key != 'q');
}

}  // namespace

void top(Bus bus, std::chrono::milliseconds interval, std::optional<std::uint64_t> count, Format format) {
  Sample before(bus);
  std::optional<Screen> screen;
  if (!count && format == Format::table && isatty(STDOUT_FILENO) == 1) screen.emplace();
  // The first view of a screen comes soon, and its rates are rough.
  auto pause = screen ? std::min(interval, std::chrono::milliseconds(100)) : interval;
  for (std::uint64_t views = 0; (screen || views < count.value_or(1)) && pause_for(pause); ++views) {
    Sample now(bus);
    if (screen) {
      fmt::print("\033[H{}\033[J", fmt::join(view_of(before, now, screen_height()), "\033[K\n"));
    } else if (format == Format::json) {
      print_json(view_as_json(before, now), 0);
    } else {
      fmt::print("{}{}\n", views == 0 ? "" : "\n", fmt::join(view_of(before, now, SIZE_MAX), "\n"));
    }
    if (std::fflush(stdout) != 0) throw base::system_failure("write the output");
    before = std::move(now);
    pause = interval;
  }
}

}  // namespace tensorbus::cli
