#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "tests/support/process.h"

namespace tensorbus::testing {

// Short messages between a test and its child, apart from the bus.
class Link {
 public:
  explicit Link(base::Fd socket) : socket_(std::move(socket)) {}

  void say(std::string_view message = "done") const;
  void say(std::int64_t number) const { say(std::to_string(number)); }
  // Throws if the other side ends first.
  std::string hear() const;  // NOLINT(modernize-use-nodiscard): hearing anything is often all that matters.
  [[nodiscard]] std::int64_t hear_number() const { return std::stoll(hear()); }
  // Says that it is done, and sleeps until it is killed.
  [[noreturn]] void say_and_hang() const;
  [[nodiscard]] int descriptor() const { return socket_.get(); }

 private:
  base::Fd socket_;
};

// The process goes before its link, so that it does not report that as a failure.
class Child : public Link, public Process {
 public:
  using Body = void (*)(Link& parent);

  // Runs the function in a fresh copy of this program, which shares only the environment.
  static Child spawn(Body body);
  // Runs it in a forked process.
  static Child fork(const std::function<void(Link& parent)>& body);

  // Call this first in main. In a spawned child it runs the body, and returns the exit code.
  // A child fails if its body throws, or if `has_failed` says so afterwards.
  static std::optional<int> run_if_spawned(int argc, char** argv, bool (*has_failed)() = nullptr);

 private:
  Child(Process process, base::Fd socket) : Link(std::move(socket)), Process(std::move(process)) {}
};

// Makes this process that user, with these groups, the first of them its own. Needs root.
void become(uid_t user, const std::vector<gid_t>& groups);

// Limits this process's open files. Root becomes nobody, because the kernel exempts root from some limits.
void limit_descriptors(std::uint64_t limit);

}  // namespace tensorbus::testing
