#include "daemon/store/keeper.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <thread>

#include <spdlog/spdlog.h>

#include "base/passing.h"
#include "daemon/store/signals.h"

namespace tensorbus::store {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A start that SIGKILL ends counts as 1, and any other as 10: a kill says little about the next start.
constexpr int most_failure_points = 100;

class Keeper {
 public:
  Keeper(const Program& program, const base::Fd& listener, std::function<void()> on_ready)
      : program_(program), listener_(listener), on_ready_(std::move(on_ready)) {
    std::ignore = std::signal(SIGCHLD, SIG_DFL);
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      throw base::system_failure("make a socket pair");
    link_ = base::Fd(ends[0]);
    brokers_link_ = base::Fd(ends[1]);
  }

  int run() {
    for (std::chrono::milliseconds pause = 0ms;;) {
      const Clock::time_point start = Clock::now();
      const int status = watch(start_broker());
      const int exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
      if (exit_status == 0 || stopping_ || !was_ever_ready_) return exit_status;
      failure_points_ += exit_status == 128 + SIGKILL ? 1 : 10;
      if (failure_points_ > most_failure_points) {
        spdlog::error("the broker does not start again, so all that it kept is lost");
        return exit_status;
      }
      spdlog::error("the broker died {}, and is started again",
                    WIFEXITED(status) ? fmt::format("with status {}", exit_status)
                                      : fmt::format("of signal {}", WTERMSIG(status)));
      pause = Clock::now() - start > 2 * pause + 50ms ? 0ms : std::min(2 * pause + 1ms, 1000ms);
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  pid_t start_broker() {
    const pid_t keeper = getpid();
    const pid_t broker = fork();
    if (broker != 0) return broker;
    try {
      if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != keeper) _exit(EXIT_FAILURE);
      std::map<std::string, int> files{{listener_name, listener_.get()}, {keeper_name, brokers_link_.get()}};
      for (const auto& [name, file] : files_) files.emplace(name, file.get());
      program_.run(files, false);
    } catch (const std::exception& failure) {
      spdlog::error("{}", failure.what());
      _exit(EXIT_FAILURE);
    }
  }

  // Returns the broker's wait status, with all that it had said taken in.
  int watch(pid_t broker) {
    if (broker < 0) {
      spdlog::error("{}", base::system_failure("fork").what());
      return W_EXITCODE(EXIT_FAILURE, 0);
    }
    while (true) {
      std::array<pollfd, 2> watched{{{signals_.descriptor(), POLLIN, 0}, {link_.get(), POLLIN, 0}}};
      poll(watched.data(), watched.size(), -1);
      const int signal = watched[0].revents != 0 ? signals_.take() : 0;
      int status = 0;
      const bool has_ended = signal == SIGCHLD && waitpid(broker, &status, WNOHANG) == broker;
      while (hear_message()) {
      }
      if (has_ended) return status;
      if (signal == 0 || signal == SIGCHLD) continue;
      stopping_ = stopping_ || signal != SIGHUP;
      // Sent second, SIGCONT could cancel the stop that LeakSanitizer waits for as the broker exits.
      if (stopping_) kill(broker, SIGCONT);
      kill(broker, signal);
    }
  }

  // The broker has more descriptors than this process and the same limit, unless someone has raised that.
  void keep(const std::string& name, base::Fd file) {
    if (!file) return spdlog::error("the keeper is out of file descriptors, so a crash would lose something");
    files_.insert_or_assign(name, std::move(file));
  }

  // False if there is none.
  bool hear_message() {
    std::array<char, 256> buffer{};
    std::deque<base::Fd> files;
    const ssize_t length = base::receive_with(link_.get(), buffer, files);
    if (length <= 0) return false;
    const std::string message =
        fmt::format("\n{}\n", std::string_view(buffer.data(), static_cast<std::size_t>(length)));
    const auto value_of = [&](const std::string& key) {
      const std::size_t line = message.find("\n" + key + "=");
      if (line == std::string::npos) return std::string();
      const std::size_t start = line + key.size() + 2;
      return message.substr(start, message.find('\n', start) - start);
    };
    if (value_of("FDSTOREREMOVE") == "1") files_.erase(value_of("FDNAME"));
    if (value_of("FDSTORE") == "1" && !files.empty()) keep(value_of("FDNAME"), std::move(files.front()));
    if (value_of("READY") == "1") {
      failure_points_ = 0;
      if (!std::exchange(was_ever_ready_, true)) on_ready_();
    }
    return true;
  }

  const Program& program_;
  const base::Fd& listener_;
  std::function<void()> on_ready_;
  store::Signals signals_{SIGTERM, SIGINT, SIGHUP, SIGCHLD};
  base::Fd link_;
  base::Fd brokers_link_;
  std::map<std::string, base::Fd> files_;
  int failure_points_ = 0;  // Since a broker was last ready.
  bool was_ever_ready_ = false;
  bool stopping_ = false;
};

}  // namespace

int keep_broker(const Program& program, const base::Fd& listener, const std::function<void()>& on_ready) {
  return Keeper(program, listener, on_ready).run();
}

}  // namespace tensorbus::store
