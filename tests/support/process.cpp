#include "tests/support/process.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "base/errors.h"

namespace tensorbus::testing {

namespace fs = std::filesystem;

void await_readable(int descriptor, std::string_view what) {
  pollfd watched{descriptor, POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&watched, 1, std::chrono::milliseconds(patience).count())) != 1) {
    throw std::runtime_error(fmt::format("gave up waiting for {}", what));
  }
}

Process::Process(const std::vector<std::string>& command, const std::map<int, int>& descriptors) : pid_(0) {
  std::vector<const char*> arguments{"setpriv", "--pdeathsig=KILL"};
  for (const std::string& word : command) arguments.push_back(word.c_str());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (const auto& [theirs, ours] : descriptors) posix_spawn_file_actions_adddup2(&files, ours, theirs);
  const int failure =
      posix_spawnp(&pid_, arguments[0], &files, nullptr, const_cast<char* const*>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&files);
  if (failure != 0) throw base::system_failure("start " + command[0], failure);
}

Process::~Process() {
  if (pid_ <= 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

int Process::wait() {
  if (pid_ <= 0) return status_;
  await_readable(base::Fd(static_cast<int>(syscall(SYS_pidfd_open, pid_, 0))).get(), "a process to end");
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return status_;
}

int Process::end(int signal) {
  if (pid_ > 0) ::kill(pid_, signal);
  return wait();
}

void Process::kill() { end(SIGKILL); }

void Process::stop() const {
  if (pid_ <= 0) return;
  ::kill(pid_, SIGSTOP);
  siginfo_t change{};
  waitid(P_PID, static_cast<id_t>(pid_), &change, WSTOPPED | WEXITED | WNOWAIT);
}

void Process::resume() const {
  if (pid_ > 0) ::kill(pid_, SIGCONT);
}

std::string program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "bin" / name;
}

Outcome run(const std::vector<std::string>& command) {
  const base::Fd out(memfd_create("stdout", MFD_CLOEXEC));
  const base::Fd err(memfd_create("stderr", MFD_CLOEXEC));
  const int status = Process(command, {{STDOUT_FILENO, out.get()}, {STDERR_FILENO, err.get()}}).wait();
  const auto content = [](const base::Fd& file) {
    return read_file(fmt::format("/proc/self/fd/{}", file.get()));
  };
  return {status, content(out), content(err)};
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw base::file_failure("read", path);
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

void write_file(const fs::path& path, std::string_view content) {
  create_directories(path.parent_path());
  if (!(std::ofstream(path, std::ios::binary) << content << std::flush))
    throw base::file_failure("write", path);
}

// Not under $TMPDIR, which may be too deep for a socket's path, or closed to other users.
TempFolder::TempFolder() {
  std::string pattern = "/tmp/tensorbus-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw base::file_failure("make", pattern);
  path_ = pattern;
  permissions(path_, fs::perms::group_exec | fs::perms::others_exec, fs::perm_options::add);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

}  // namespace tensorbus::testing
