#include <csignal>
#include <cstdlib>

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "base/system_limits.h"
#include "base/unix_socket.h"
#include "daemon/arguments.h"
#include "daemon/background.h"
#include "daemon/journal/format.h"
#include "daemon/server/server.h"
#include "daemon/socket_file.h"
#include "daemon/store/keeper.h"
#include "daemon/store/store.h"

namespace tensorbus::daemon {
namespace {

std::filesystem::path choose_socket(const Arguments& arguments) {
  if (arguments.socket.empty()) return base::default_socket_path();
  return arguments.on_demand ? absolute(arguments.socket) : arguments.socket;
}

// Few tests send enough values to reach a lane, so they also run in the ways that this variable picks.
core::LaneOptions choose_lanes() {
  constexpr std::size_t most_files = 1024;
  core::LaneOptions lanes{.after_values = 32,
                          .most_files = std::min<std::size_t>(most_files, base::descriptor_limit() / 8)};
  const std::string way = base::environment("TENSORBUS_TEST_LANES");
  if (way == "never") lanes.after_values = 0;
  if (way == "always" || way == "recalled") lanes.after_values = 1;
  lanes.recalls_at_random = way == "recalled";
  return lanes;
}

server::Options choose_options(const Arguments& arguments) {
  server::Options options{.quota = {arguments.quota_bytes, arguments.device_quota_bytes},
                          .client_limits = {.memory_bytes = arguments.client_memory_bytes.value_or(
                                                proto::default_client_memory_bytes),
                                            .segments = base::descriptor_limit() / 2},
                          .group = arguments.group,
                          .idle_exit = std::nullopt,
                          .metrics_address = arguments.metrics_address,
                          .lanes = choose_lanes()};
  if (arguments.quota_bytes == 0) {
    // Clients pay for the pages. Only a broker that a client started is known to share their cgroup.
    const std::uint64_t memory = base::physical_memory_bytes();
    options.quota.host_bytes =
        (arguments.on_demand ? std::min(memory, base::cgroup_memory_limit()) : memory) / 2;
  }
  if (arguments.idle_seconds) {
    options.idle_exit =
        std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(*arguments.idle_seconds));
  }
  return options;
}

int run_keeper(const Arguments& arguments, const store::Program& program, base::Fd activated_socket) try {
  if (activated_socket) return store::keep_broker(program, activated_socket, store::report_ready_to_systemd);
  const std::filesystem::path path = choose_socket(arguments);
  base::Fd launcher = arguments.on_demand ? move_to_background() : base::Fd();
  const SocketFile file(path, arguments.group);
  // A broker that a client starts has that client's $NOTIFY_SOCKET.
  return store::keep_broker(program, file.socket(), [&] {
    launcher ? report_ready(std::move(launcher)) : store::report_ready_to_systemd();
  });
} catch (const SocketTaken& taken) {
  spdlog::log(arguments.on_demand ? spdlog::level::debug : spdlog::level::err, "{}", taken.what());
  return base::exit_socket_taken;
}

int run(const Arguments& arguments, store::Program program) {
  if (arguments.journal_to_read)
    return journal::can_read_journal(*arguments.journal_to_read) ? EXIT_SUCCESS : EXIT_FAILURE;
  spdlog::set_level(spdlog::level::from_str(arguments.log_level));
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
  base::raise_descriptor_limit();  // Clients and segments take descriptors.
  auto inheritance = arguments.manifest ? store::Inheritance::from_manifest(*arguments.manifest)
                                        : store::Inheritance::from_systemd();
  if (!arguments.manifest && !arguments.systemd)
    return run_keeper(arguments, program, inheritance.take(store::listener_name));
  if (!inheritance.files.contains(store::listener_name)) {
    spdlog::error("--systemd needs a socket from systemd. Start tensorbus.socket.");
    return exit_usage;
  }
  server::Options options = choose_options(arguments);
  options.socket = base::bound_path(inheritance.files.at(store::listener_name));
  if (options.socket.empty() && !arguments.systemd) options.socket = choose_socket(arguments);
  server::serve(options, std::move(inheritance), std::move(program));
  spdlog::info("stopped");
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tensorbus::daemon

int main(int argc, char** argv) try {
  spdlog::set_default_logger(spdlog::stderr_color_st("tensorbusd"));
  const auto arguments = tensorbus::daemon::read_arguments(argc, argv);
  if (const int* status = std::get_if<int>(&arguments)) return *status;
  return tensorbus::daemon::run(std::get<tensorbus::daemon::Arguments>(arguments), {argc, argv});
} catch (const std::exception& failure) {
  spdlog::error("{}", failure.what());
  return EXIT_FAILURE;
}
