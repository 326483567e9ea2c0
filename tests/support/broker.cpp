#include "tests/support/broker.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/errors.h"
#include "base/unix_socket.h"

namespace tensorbus::testing {

Broker::Broker(BrokerOptions options) : options_(std::move(options)) { start(); }

void Broker::start() {
  std::vector<std::string> command{options_.program};
  if (options_.descriptor_limit && geteuid() == 0) {
    // The build folder may be closed to other users.
    const TempFolder& home = program_folder_.emplace();
    std::filesystem::copy_file(options_.program, home / "tensorbusd");
    if (chown(folder_.path().c_str(), nobody, nobody) != 0)
      throw base::file_failure("give away", folder_.path());
    command = {fmt::format("--reuid={}", nobody), fmt::format("--regid={}", nobody), "--clear-groups",
               home / "tensorbusd"};
  }
  if (options_.descriptor_limit) {
    command.insert(command.end() - 1, {"prlimit", fmt::format("--nofile={}", *options_.descriptor_limit)});
  }
  if (options_.lanes) command.insert(command.end() - 1, {"env", "TENSORBUS_TEST_LANES=" + *options_.lanes});
  command.insert(command.end(), {"--socket", socket()});
  command.insert(command.end(), options_.arguments.begin(), options_.arguments.end());

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) throw base::system_failure("make a pipe");
  log_pipe_ = base::Fd(ends[0]);
  {
    const base::Fd brokers_end(ends[1]);
    keeper_.emplace(command, std::map<int, int>{{STDERR_FILENO, brokers_end.get()}});
  }

  log_.clear();
  await_listening();
}

std::string Broker::take_line(std::string_view text) {
  while (true) {
    const bool has_ended = (base::poll_for(log_pipe_.get(), 0) & POLLHUP) != 0;
    const std::size_t found = log().find(text);
    if (const std::size_t end = log_.find('\n', found); end != std::string::npos) {
      const std::size_t begin = log_.rfind('\n', found) + 1;
      std::string line = log_.substr(begin, end - begin);
      log_.erase(begin, end + 1 - begin);
      return line;
    }
    if (has_ended) throw std::runtime_error("the broker ended, and said: " + log_);
    await_readable(log_pipe_.get(), fmt::format("the broker to say {:?} after {:?}", text, log_));
  }
}

void Broker::await_listening() {
  constexpr std::string_view before_pid = " as pid ";
  greeting_ = take_line("listening at");
  pid_ = std::stoi(greeting_.substr(greeting_.rfind(before_pid) + before_pid.size()));
}

void Broker::stop() const {
  ::kill(pid_, SIGSTOP);
  // Only a parent is told when a process has stopped.
  while (read_file(fmt::format("/proc/{}/stat", pid_)).find(") T ") == std::string::npos)
    std::this_thread::yield();
}

void Broker::resume() const { ::kill(pid_, SIGCONT); }

void Broker::kill() {
  const base::Fd child(static_cast<int>(syscall(SYS_pidfd_open, pid_, 0)));
  keeper_->kill();
  if (child) await_readable(child.get(), "the broker to end with its keeper");
}

void Broker::crash() {
  ::kill(pid_, SIGKILL);
  take_line("died of signal 9");
  await_listening();
}

void Broker::upgrade() {
  ::kill(keeper_->pid(), SIGHUP);
  await_listening();
}

void Broker::make_current() const { set_environment("TENSORBUS_SOCKET", socket()); }

std::string Broker::log() {
  std::array<char, 4096> buffer{};
  for (ssize_t length = 0; (length = read(log_pipe_.get(), buffer.data(), buffer.size())) > 0;) {
    log_.append(buffer.data(), static_cast<std::size_t>(length));
  }
  return log_;
}

void set_environment(const char* variable, const std::optional<std::string>& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if ((value ? setenv(variable, value->c_str(), 1) : unsetenv(variable)) != 0) {
    throw base::system_failure("change the environment");
  }
}

}  // namespace tensorbus::testing
