#include <grp.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <CLI/CLI.hpp>

#include "daemon/background.h"
#include "daemon/memory_limits.h"
#include "daemon/server/server.h"
#include "proto/errors.h"
#include "proto/limits.h"
#include "proto/text.h"
#include "proto/unix_socket.h"

namespace tensorbus::daemon {
namespace {

struct Arguments {
  std::filesystem::path socket;
  std::uint64_t quota_bytes = 0;
  std::optional<std::uint64_t> device_quota_bytes;
  std::string group;
  std::string log_level = "info";
  std::optional<double> idle_seconds;
  bool on_demand = false;
};

void describe_arguments(CLI::App& app, Arguments& arguments) {
  constexpr double seconds_in_a_year = 365.0 * 24 * 3600;
  app.set_version_flag("--version", "tensorbusd " TENSORBUS_VERSION);
  app.add_option("--socket", arguments.socket,
                 "Where to listen [$TENSORBUS_SOCKET, else this user's default]")
      ->type_name("PATH");
  for (CLI::Option* quota : {app.add_option("--quota", arguments.quota_bytes,
                                            "The most shared memory in all, such as 8GiB [half of RAM]"),
                             app.add_option("--device-quota", arguments.device_quota_bytes,
                                            "The most memory on each GPU [all that it has]")}) {
    quota->transform(CLI::AsSizeValue(true).description(""))
        ->check(CLI::Range(proto::piece_bytes, proto::max_quota_bytes).description(""))
        ->type_name("SIZE");
  }
  app.add_option("--group", arguments.group, "A group, by name or number, whose members may connect too")
      ->type_name("NAME");
  app.add_option("--log-level", arguments.log_level, "How much to write to standard error [info]")
      ->check(CLI::IsMember({"debug", "info", "warning", "error", "off"}))
      ->type_name("LEVEL");
  app.add_option("--idle-exit", arguments.idle_seconds,
                 "Stop after this long with no client and nothing kept")
      ->check(CLI::Range(0.0, seconds_in_a_year).description(""))
      ->type_name("SECONDS");
  app.add_flag("--on-demand", arguments.on_demand,
               "Run in the background, as when a client starts the broker");
}

std::optional<gid_t> find_group(const std::string& name) {
  if (name.empty()) return std::nullopt;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  if (const group* found = getgrnam(name.c_str())) return found->gr_gid;
  gid_t number = 0;
  if (!CLI::detail::lexical_cast(name, number)) throw proto::invalid("there is no group {:?}", name);
  return number;
}

std::filesystem::path choose_socket(const Arguments& arguments) {
  const std::filesystem::path named =
      arguments.socket.empty() ? proto::configured_socket_path() : arguments.socket;
  if (named.empty()) return proto::default_socket_path();
  return arguments.on_demand ? absolute(named) : named;
}

server::Options choose_options(const Arguments& arguments) {
  server::Options options{.quota = {arguments.quota_bytes, arguments.device_quota_bytes},
                          .idle_exit = std::nullopt};
  if (arguments.quota_bytes == 0) {
    // Clients pay for the pages. Only a broker that a client started is known to share their cgroup.
    const std::uint64_t memory = physical_memory_bytes();
    options.quota.host_bytes = (arguments.on_demand ? std::min(memory, cgroup_memory_limit()) : memory) / 2;
  }
  if (arguments.idle_seconds) {
    options.idle_exit =
        std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(*arguments.idle_seconds));
  }
  return options;
}

// Each client and each segment takes a descriptor.
void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int run(const Arguments& arguments) {
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  raise_descriptor_limit();
  const std::filesystem::path socket = choose_socket(arguments);
  const server::Options options = choose_options(arguments);
  proto::Fd launcher = arguments.on_demand ? move_to_background() : proto::Fd();
  try {
    server::Listener listener(socket, find_group(arguments.group));
    server::serve(listener, options, [&] {
      spdlog::info("listening at {:?} with a quota of {}", socket.native(),
                   proto::describe_bytes(options.quota.host_bytes));
      if (launcher) report_ready(std::move(launcher));
    });
  } catch (const server::SocketTaken& taken) {
    spdlog::log(arguments.on_demand ? spdlog::level::debug : spdlog::level::err, "{}", taken.what());
    return proto::exit_socket_taken;
  }
  spdlog::info("stopped");
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tensorbus::daemon

int main(int argc, char** argv) try {
  spdlog::set_default_logger(spdlog::stderr_color_st("tensorbusd"));
  CLI::App app("The tensorbus broker. It runs in the foreground until SIGTERM.", "tensorbusd");
  tensorbus::daemon::Arguments arguments;
  tensorbus::daemon::describe_arguments(app, arguments);
  CLI11_PARSE(app, argc, argv);
  spdlog::set_level(spdlog::level::from_str(arguments.log_level));
  return tensorbus::daemon::run(arguments);
} catch (const std::exception& failure) {
  spdlog::error("{}", failure.what());
  return EXIT_FAILURE;
}
