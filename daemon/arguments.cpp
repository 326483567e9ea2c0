#include "daemon/arguments.h"

#include <CLI/CLI.hpp>

#include "proto/errors.h"
#include "proto/limits.h"
#include "proto/text.h"
#include "proto/unix_socket.h"

namespace tensorbus::daemon {
namespace {

void describe_arguments(CLI::App& app, Arguments& arguments) {
  constexpr double seconds_in_a_year = 365.0 * 24 * 3600;
  app.set_version_flag("--version", "tensorbusd " TENSORBUS_VERSION);
  app.add_option("--socket", arguments.socket, "Where to listen [this user's default]")->type_name("PATH");
  for (CLI::Option* quota : {app.add_option("--quota", arguments.quota_bytes,
                                            "The most shared memory in all, such as 8GiB [half of RAM]"),
                             app.add_option("--device-quota", arguments.device_quota_bytes,
                                            "The most memory on each GPU [all that it has]"),
                             app.add_option("--client-memory", arguments.client_memory_bytes,
                                            "The most of the broker's own memory for one client's queued "
                                            "values, and again for its names and tickets [1GiB]")}) {
    quota
        ->transform(CLI::AsSizeValue(true).description(""))
        // The transform that is added last runs first.
        ->transform([](std::string size) {
          if (size.find('.') == std::string::npos) return size;
          throw CLI::ValidationError("it must be a whole number with a unit, such as 1536MiB");
        })
        ->check([](const std::string& bytes) {
          const std::uint64_t size = std::stoull(bytes);
          return size < proto::piece_bytes || size > proto::max_quota_bytes ? "it must be from 2MiB to 64TiB"
                                                                            : "";
        })
        ->type_name("SIZE");
  }
  app.add_option("--group", arguments.group, "A group, by name or number, whose members may connect too")
      ->type_name("NAME");
  app.add_option("--metrics", arguments.metrics_address,
                 "Serve Prometheus metrics there, such as 127.0.0.1:9464")
      ->check([](const std::string& address) {
        const std::size_t colon = address.rfind(':');
        const bool is_one_address = colon != std::string::npos && colon > 0 &&
                                    address.find(',') == std::string::npos && colon + 1 < address.size() &&
                                    address.find_first_not_of("0123456789", colon + 1) == std::string::npos;
        return is_one_address ? "" : fmt::format("{} is not HOST:PORT", proto::quote(address));
      })
      ->type_name("HOST:PORT");
  app.add_option("--log-level", arguments.log_level, "How much to write to standard error [info]")
      ->check(CLI::IsMember({"debug", "info", "warning", "error", "off"}))
      ->type_name("LEVEL");
  app.add_option("--idle-exit", arguments.idle_seconds,
                 "Stop after this long with no client and nothing kept")
      ->check(CLI::Range(0.0, seconds_in_a_year).description(""))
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
    const std::string value = proto::environment(variable.c_str());
    try {
      if (!value.empty()) option->add_result(value)->run_callback();
    } catch (const CLI::ParseError& failure) {
      throw CLI::ValidationError(fmt::format("{} is {}", variable, proto::quote(value)), failure.what());
    }
  }
}

}  // namespace

std::variant<Arguments, int> read_arguments(int argc, char** argv) {
  CLI::App app("The tensorbus broker. It runs in the foreground until SIGTERM. SIGHUP upgrades it in place.",
               "tensorbusd");
  Arguments arguments;
  describe_arguments(app, arguments);
  try {
    app.parse(argc, argv);
    read_variables(app);
  } catch (const CLI::ParseError& stop) {
    return app.exit(stop);
  }
  return arguments;
}

}  // namespace tensorbus::daemon
