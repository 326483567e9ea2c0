#include "tests/support/broker.h"

#include <fcntl.h>

#include <array>
#include <cstdlib>

#include "proto/errors.h"

namespace tensorbus::testing {

Broker::Broker(BrokerOptions options) : options_(std::move(options)) { start(); }

void Broker::start() {
  std::vector<std::string> command{program("tensorbusd")};
  if (options_.descriptor_limit && geteuid() == 0) {
    // The build folder may be closed to other users.
    const TempFolder& home = program_folder_.emplace();
    std::filesystem::copy_file(program("tensorbusd"), home / "tensorbusd");
    if (chown(folder_.path().c_str(), nobody, nobody) != 0)
      throw proto::file_failure("give away", folder_.path());
    command = {fmt::format("--reuid={}", nobody), fmt::format("--regid={}", nobody), "--clear-groups",
               home / "tensorbusd"};
  }
  if (options_.descriptor_limit) {
    command.insert(command.end() - 1, {"prlimit", fmt::format("--nofile={}", *options_.descriptor_limit)});
  }
  command.insert(command.end(), {"--socket", socket()});
  command.insert(command.end(), options_.arguments.begin(), options_.arguments.end());

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) throw proto::system_failure("make a pipe");
  log_pipe_ = proto::Fd(ends[0]);
  {
    const proto::Fd brokers_end(ends[1]);
    process_.emplace(command, std::map<int, int>{{STDERR_FILENO, brokers_end.get()}});
  }

  log_.clear();
  while (!log().ends_with('\n')) {
    await_readable(log_pipe_.get(), "the broker to start");
    if (log().empty()) throw std::runtime_error("the broker ended without a word");
  }
  if (log_.find("listening at") == std::string::npos) throw std::runtime_error("the broker said: " + log_);
  log_.clear();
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
    throw proto::system_failure("change the environment");
  }
}

}  // namespace tensorbus::testing
