#include "daemon/arguments.h"

#include <grp.h>

#include <charconv>
#include <cmath>
#include <cstdlib>

#include <CLI/CLI.hpp>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "proto/limits.h"

namespace tensorbus::daemon {
namespace {

// CLI11's own conversion reads 010 as octal and 0x10 as hexadecimal.
template <typename Number>
std::optional<Number> read_decimal(std::string_view text) {
  Number number{};
  const auto [stop, fault] = std::from_chars(text.begin(), text.end(), number);
  return fault == std::errc() && stop == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> bytes_in(const std::string& unit) try {
  if (!CLI::detail::isalpha(unit)) return std::nullopt;
  std::string one = "1" + unit;
  CLI::AsSizeValue(/*kb_is_1000=*/true)(one);
  return std::stod(one);
} catch (const CLI::ValidationError&) {
  return std::nullopt;
}

// A decimal number with a unit, or a percentage of `whole` where there is one.
std::uint64_t read_size(const std::string& size, std::optional<std::uint64_t> whole) {
  const auto refusal = [&](std::string_view reason) {
    return CLI::ValidationError(fmt::format("{} {}", base::quote(size), reason));
  };
  const std::size_t unit_start = std::min(size.find_first_not_of(" 0123456789."), size.size());
  const auto number = read_decimal<double>(CLI::detail::trim_copy(size.substr(0, unit_start)));
  const std::string unit = CLI::detail::trim_copy(size.substr(unit_start));
  const std::optional<double> factor =
      unit == "%" ? static_cast<double>(whole.value_or(0)) / 100 : bytes_in(unit);
  if (!number || !factor) throw refusal("is not a size such as 512MiB or 1.5GiB");
  if (unit == "%" && !whole)
    throw refusal("is a percentage, and the broker cannot know a GPU's size. Give a size such as 8GiB.");
  if (unit == "%" && *number > 100) throw refusal("is more than all of RAM");
  const double bytes = std::round(*number * *factor);
  if (bytes < proto::piece_bytes || bytes > proto::max_quota_bytes)
    throw refusal("is not from 2MiB to 64TiB");
  return static_cast<std::uint64_t>(bytes);
}

std::optional<gid_t> find_group(const std::string& name) {
  if (name.empty()) return std::nullopt;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  if (const group* found = getgrnam(name.c_str())) return found->gr_gid;
  if (const auto number = read_decimal<gid_t>(name)) return number;
  throw CLI::ValidationError("--group", fmt::format("there is no group {}", base::quote(name)));
}

void describe_arguments(CLI::App& app, Arguments& arguments) {
  constexpr double seconds_in_a_year = 365.0 * 24 * 3600;
  app.set_version_flag("--version", "tensorbusd " TENSORBUS_VERSION);
  app.add_option("--socket", arguments.socket, "Where to listen [this user's default]")->type_name("PATH");
  const auto add_size = [&](const char* name, auto& bytes, const char* help,
                            std::optional<std::uint64_t> whole) {
    app.add_option(name, bytes, help)
        ->transform([whole](const std::string& size) { return std::to_string(read_size(size, whole)); })
        ->type_name("SIZE");
  };
  const std::uint64_t ram = base::physical_memory_bytes();
  add_size("--quota", arguments.quota_bytes,
           "The most shared memory in all, such as 1.5GiB, or 25% of RAM [half of RAM]", ram);
  add_size("--device-quota", arguments.device_quota_bytes, "The most memory on each GPU [all that it has]",
           std::nullopt);
  add_size("--client-memory", arguments.client_memory_bytes,
           "The most of the broker's own memory for one client's queued values, and again for its names and "
           "tickets [1GiB]",
           ram);
  app.add_option_function<std::string>(
         "--group", [&](const std::string& name) { arguments.group = find_group(name); },
         "A group, by name or number, whose members may connect too")
      ->type_name("NAME");
  app.add_option("--metrics", arguments.metrics_address,
                 "Serve Prometheus metrics there, such as 127.0.0.1:9464")
      ->check([](const std::string& address) {
        const std::size_t colon = address.rfind(':');
        const bool is_one_address = colon != std::string::npos && colon > 0 &&
                                    address.find(',') == std::string::npos &&
                                    read_decimal<std::uint16_t>(address.substr(colon + 1));
        return is_one_address ? "" : fmt::format("{} is not HOST:PORT", base::quote(address));
      })
      ->type_name("HOST:PORT");
  app.add_option("--log-level", arguments.log_level, "How much to write to standard error [info]")
      ->check(CLI::IsMember({"debug", "info", "warning", "error", "off"}))
      ->type_name("LEVEL");
  app.add_option("--idle-exit", arguments.idle_seconds,
                 "Stop after this long with no client and nothing kept")
      ->check([](const std::string& given) {
        const double seconds = read_decimal<double>(given).value_or(-1);
        return seconds >= 0 && seconds <= seconds_in_a_year
                   ? ""
                   : fmt::format("{} is not a number of seconds up to a year", base::quote(given));
      })
      ->type_name("SECONDS");
  app.add_flag("--on-demand", arguments.on_demand,
               "Run in the background, as when a client starts the broker");
  app.add_flag("--systemd", arguments.systemd,
               "Use systemd's socket and descriptor store, and start no keeper");
  app.add_option("--inherit", arguments.manifest)->group("");
  app.add_option("--reads-journal", arguments.journal_to_read)->group("");
  app.footer("Each option can also come from a variable: TENSORBUS_DEVICE_QUOTA for --device-quota.");
}

// Not with envname(), with which some releases of CLI11 pass over a bad value in silence.
void read_variables(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->count() > 0 || option->get_group().empty() || option == app.get_help_ptr() ||
        option == app.get_version_ptr())
      continue;
    std::string variable = "TENSORBUS_" + option->get_lnames().front();
    for (char& letter : variable) letter = letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
    const std::string value = base::environment(variable.c_str());
    try {
      if (!value.empty()) option->add_result(value)->run_callback();
    } catch (const CLI::ParseError& failure) {
      throw CLI::ValidationError(fmt::format("{} is {}", variable, base::quote(value)), failure.what());
    }
  }
}

}  // namespace

std::variant<Arguments, int> read_arguments(int argc, char** argv) {
  CLI::App app("The tensorbus broker. It runs in the foreground until SIGTERM. SIGHUP upgrades it in place.",
               "tensorbusd");
  Arguments arguments;
  describe_arguments(app, arguments);
  // One line, because a client that fails to start a broker reports the last line of its log.
  app.failure_message(
      [](const CLI::App*, const CLI::Error& fault) { return fmt::format("tensorbusd: {}\n", fault.what()); });
  try {
    app.parse(argc, argv);
    read_variables(app);
  } catch (const CLI::ParseError& stop) {
    return app.exit(stop) == 0 ? EXIT_SUCCESS : exit_usage;
  }
  return arguments;
}

}  // namespace tensorbus::daemon
