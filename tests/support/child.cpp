#include "tests/support/child.h"

#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <iostream>

#include "base/errors.h"

namespace tensorbus::testing {
namespace {

constexpr int link_descriptor = 3;
constexpr std::string_view child_flag = "--child";

bool (*failure_check)() = nullptr;

// Two runs of one program are loaded at different addresses, so a function travels as its distance from this.
std::uintptr_t landmark() { return reinterpret_cast<std::uintptr_t>(&landmark); }

std::pair<base::Fd, base::Fd> make_link() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw base::system_failure("make a link");
  }
  return {base::Fd(ends[0]), base::Fd(ends[1])};
}

int run_body(const std::function<void(Link&)>& body, base::Fd socket) {
  Link parent(std::move(socket));
  try {
    body(parent);
  } catch (const std::exception& failure) {
    std::cerr << "child " << getpid() << " failed: " << failure.what() << '\n';
    return EXIT_FAILURE;
  }
  return failure_check != nullptr && failure_check() ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace

void Link::say(std::string_view message) const {
  // The first byte tells an empty message from the end. It also reports a failed check, in case this process
  // is killed.
  const std::string packet = (failure_check != nullptr && failure_check() ? "!" : ".") + std::string(message);
  if (send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL) < 0) throw base::system_failure("talk");
}

std::string Link::hear() const {
  await_readable(socket_.get(), "a message from another process");
  std::array<char, 4096> packet{};
  const ssize_t length = recv(socket_.get(), packet.data(), packet.size(), 0);
  if (length <= 0) throw std::runtime_error("the other process ended before it spoke");
  if (packet[0] == '!') throw std::runtime_error("a check failed in the other process");
  return {packet.data() + 1, static_cast<std::size_t>(length - 1)};
}

void Link::say_and_hang() const {
  say();
  while (true) pause();
}

Child Child::spawn(Body body) {
  auto [ours, theirs] = make_link();
  const std::string distance = std::to_string(reinterpret_cast<std::uintptr_t>(body) - landmark());
  Process process({std::filesystem::read_symlink("/proc/self/exe"), std::string(child_flag), distance},
                  {{link_descriptor, theirs.get()}});
  return {std::move(process), std::move(ours)};
}

Child Child::fork(const std::function<void(Link&)>& body) {
  auto [ours, theirs] = make_link();
  std::ignore = std::fflush(nullptr);
  const pid_t pid = ::fork();
  if (pid < 0) throw base::system_failure("fork");
  if (pid > 0) return {Process(pid), std::move(ours)};
  ours = base::Fd();
  const int status = run_body(body, std::move(theirs));
  std::ignore = std::fflush(nullptr);
  _exit(status);
}

std::optional<int> Child::run_if_spawned(int argc, char** argv, bool (*has_failed)()) {
  failure_check = has_failed;
  if (argc != 3 || argv[1] != child_flag) return std::nullopt;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return run_body(reinterpret_cast<Body>(landmark() + std::stoull(argv[2])), base::Fd(link_descriptor));
}

void become(uid_t user, const std::vector<gid_t>& groups) {
  if (setgroups(groups.size() - 1, groups.data() + 1) != 0 || setgid(groups[0]) != 0 || setuid(user) != 0) {
    throw base::system_failure("change the user");
  }
  // A change of user resets both.
  prctl(PR_SET_DUMPABLE, 1);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void limit_descriptors(std::uint64_t limit) {
  const rlimit both{limit, limit};
  if (setrlimit(RLIMIT_NOFILE, &both) != 0) throw base::system_failure("limit open files");
  if (geteuid() == 0) become(nobody, {nobody});
}

}  // namespace tensorbus::testing
