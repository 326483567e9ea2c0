#pragma once

#include <optional>

#include <tensorbus/bus.h>

#include "tests/support/process.h"

namespace tensorbus::testing {

struct BrokerOptions {
  std::vector<std::string> arguments{"--quota=8GiB"};
  // Under a limit on open files. If the tests run as root, the broker then runs as nobody.
  std::optional<int> descriptor_limit{};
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
  Process& process() { return process_.value(); }
  // What it has logged since it said that it listens.
  std::string log();

 private:
  BrokerOptions options_;
  TempFolder folder_;
  std::optional<TempFolder> program_folder_;
  proto::Fd log_pipe_;
  std::string log_;
  std::optional<Process> process_;
};

// For a process that has no other thread which reads the environment. No value unsets the variable.
void set_environment(const char* variable, const std::optional<std::string>& value);

}  // namespace tensorbus::testing
