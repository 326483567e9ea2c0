#pragma once

#include <optional>

#include <tensorbus/bus.h>

#include "tests/support/process.h"

namespace tensorbus::testing {

struct BrokerOptions {
  std::vector<std::string> arguments{"--quota=8GiB"};
  // Under a limit on open files. If the tests run as root, the broker then runs as nobody.
  std::optional<int> descriptor_limit{};
  std::string program = testing::program("tensorbusd");
  // For $TENSORBUS_TEST_LANES. With none, the broker has this process's.
  std::optional<std::string> lanes{};
};

// A real tensorbusd, listening in a folder of its own.
class Broker {
 public:
  explicit Broker(BrokerOptions options = {});

  // On the same socket, once the last one has ended.
  void start();
  // Points $TENSORBUS_SOCKET at this broker, for this process and its children.
  void make_current() const;

  [[nodiscard]] Bus connect() const { return tensorbus::connect(socket()); }
  [[nodiscard]] std::filesystem::path socket() const { return folder_ / "bus.sock"; }
  // The process that was started.
  Process& keeper() { return keeper_.value(); }
  // Its child, which serves.
  [[nodiscard]] pid_t pid() const { return pid_; }

  // Each returns once it has taken effect.
  void stop() const;
  void resume() const;
  // The keeper too, so that nothing is left.
  void kill();
  // SIGKILL, after which the keeper starts another.
  void crash();
  // SIGHUP.
  void upgrade();

  // The line in which it last said that it listens.
  [[nodiscard]] const std::string& greeting() const { return greeting_; }
  // What it has logged, apart from those lines and what crash() caused.
  std::string log();

 private:
  // Takes the first line that has the text out of the log, once there is one.
  std::string take_line(std::string_view text);
  void await_listening();

  BrokerOptions options_;
  TempFolder folder_;
  std::optional<TempFolder> program_folder_;
  base::Fd log_pipe_;
  std::string log_;
  std::string greeting_;
  pid_t pid_ = 0;
  std::optional<Process> keeper_;
};

// For a process that has no other thread which reads the environment. No value unsets the variable.
void set_environment(const char* variable, const std::optional<std::string>& value);

}  // namespace tensorbus::testing
