#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <thread>

#include "base/text.h"
#include "base/unix_socket.h"
#include "client/src/api/bus_state.h"
#include "client/src/session/connections.h"
#include "client/src/session/greeting.h"

namespace tensorbus {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using detail::BusState;

// The tensorbusd that was installed with this library, or else the one on PATH.
std::string daemon_program() {
  Dl_info library{};
  std::error_code missing;
  if (dladdr(reinterpret_cast<void*>(&daemon_program), &library) == 0) return "tensorbusd";
  const fs::path beside = fs::path(library.dli_fname).parent_path() / TENSORBUS_LIB_TO_BIN / "tensorbusd";
  return exists(beside, missing) ? beside.native() : "tensorbusd";
}

pid_t spawn_daemon(const fs::path& socket, const fs::path& log) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals{};
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGCHLD);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::string program = daemon_program();
  const auto arguments =
      std::to_array<const char*>({program.c_str(), "--on-demand", "--idle-exit=60", "--log-level=warning",
                                  "--socket", socket.c_str(), nullptr});
  pid_t launcher = 0;
  const int failure = posix_spawnp(&launcher, program.c_str(), &files, &attributes,
                                   const_cast<char* const*>(arguments.data()), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (failure != 0) throw base::system_failure(fmt::format("start {}", base::quote(program)), failure);
  return launcher;
}

// Returns once a broker listens, or another is about to.
void start_daemon(const fs::path& socket) {
  const fs::path log = socket.native() + ".log";
  const pid_t launcher = spawn_daemon(socket, log);
  int status = 0;
  // If this program reaps all its children the status is gone, and the next connect tells.
  if (TEMP_FAILURE_RETRY(waitpid(launcher, &status, 0)) != launcher || status == 0) return;
  if (WIFEXITED(status) && WEXITSTATUS(status) == base::exit_socket_taken)
    return std::this_thread::sleep_for(10ms);
  std::string last_words;
  std::ifstream lines(log);
  for (std::string line; getline(lines, line);) last_words = line;
  throw base::error(ErrorCode::broker_lost, "the default broker did not start: {} (from {})", last_words,
                    base::quote(log.native()));
}

Bus connect_to_default() {
  const fs::path socket = base::default_socket_path();
  for (const auto deadline = detail::Clock::now() + 20s; detail::Clock::now() < deadline;) {
    try {
      if (auto connection = detail::connection_to(socket))
        return BusState::make_bus(std::move(connection), socket);
    } catch (const Error& failure) {
      // An idle broker may leave just as this client comes.
      if (failure.code() != ErrorCode::broker_lost) throw;
    }
    start_daemon(socket);
  }
  throw base::error(ErrorCode::broker_lost, "the default broker at {} does not come up",
                    base::quote(socket.native()));
}

}  // namespace

Bus connect() {
  const fs::path configured = base::configured_socket_path();
  return configured.empty() ? connect_to_default() : connect(configured);
}

Bus connect(const fs::path& socket) {
  if (auto connection = detail::connection_to(socket))
    return BusState::make_bus(std::move(connection), socket);
  throw base::error(ErrorCode::broker_lost, "no broker listens at {}. Start one with tensorbusd --socket.",
                    base::quote(socket.native()));
}

Bus connect(const fs::path& socket, std::uint64_t broker_id) {
  if (auto connection = detail::connection_with(broker_id))
    return BusState::make_bus(std::move(connection), socket);
  auto connection = detail::connection_to(socket);
  if (connection) {
    Bus bus = BusState::make_bus(connection, socket);
    if (bus.broker_id() == broker_id) return bus;
  }
  throw base::error(
      ErrorCode::broker_lost, "the broker that was at {} has stopped or lost its socket, and {}",
      base::quote(socket.native()), connection ? "another listens there" : "no broker listens there");
}

void set_default_label(std::string_view label) {
  detail::default_label = new std::string(label.substr(0, proto::max_label_bytes));
}

std::optional<Bus> bus_of(const Storage& storage) {
  const detail::StorageState* known = detail::Access::state(storage)->as_first_sent();
  if (known == nullptr) return std::nullopt;
  return BusState::make_bus(std::static_pointer_cast<detail::Connection>(known->home),
                            detail::Connection::of(*known).path());
}

}  // namespace tensorbus
