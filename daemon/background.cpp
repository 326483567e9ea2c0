#include "daemon/background.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/errors.h"

namespace tensorbus::daemon {
namespace {

// closefrom() is newer than the oldest glibc that the wheel serves.
void close_inherited_descriptors() {
  const std::vector<std::filesystem::path> open(std::filesystem::directory_iterator("/proc/self/fd"), {});
  for (const std::filesystem::path& entry : open) {
    if (const int descriptor = std::stoi(entry.filename()); descriptor > STDERR_FILENO) close(descriptor);
  }
}

}  // namespace

base::Fd move_to_background() {
  close_inherited_descriptors();
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw base::system_failure("make a pipe");
  const base::Fd from_child(ends[0]);
  base::Fd to_parent(ends[1]);

  const pid_t child = fork();
  if (child < 0) throw base::system_failure("fork");
  if (child == 0) {
    if (setsid() < 0 || chdir("/") != 0) throw base::system_failure("detach");
    return to_parent;
  }

  to_parent = base::Fd();
  char ready = 0;
  if (read(from_child.get(), &ready, 1) == 1) _exit(EXIT_SUCCESS);
  int status = 0;
  _exit(waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE);
}

void report_ready(base::Fd launcher) {
  // If the launcher has been killed there is nobody to tell, and clients find the socket all the same.
  std::ignore = write(launcher.get(), "", 1);
}

}  // namespace tensorbus::daemon
