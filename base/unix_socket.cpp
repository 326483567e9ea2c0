#include "base/unix_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::base {
namespace {

constexpr std::string_view own_descriptors = "/proc/self/fd/";

// The runtime folder goes at the user's last logout, which a job outlasts.
std::filesystem::path default_directory(bool is_for_a_job) {
  // su and batch schedulers pass on an XDG_RUNTIME_DIR that is another user's, or another machine's.
  const std::filesystem::path runtime = environment("XDG_RUNTIME_DIR");
  struct stat status {};
  if (!is_for_a_job && runtime.is_absolute() && stat(runtime.c_str(), &status) == 0 &&
      status.st_uid == geteuid()) {
    return runtime / "tensorbus";
  }
  const std::filesystem::path temporary = environment("TMPDIR");
  return (temporary.is_absolute() ? temporary : "/tmp") / fmt::format("tensorbus-{}", geteuid());
}

void make_private_directory(const std::filesystem::path& path) {
  struct stat status {};
  if ((mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(path.c_str(), &status) != 0) {
    throw file_failure("make the directory", path);
  }
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw error(ErrorCode::permission_denied,
                "{} is not a directory that only this user can enter. Remove it, or set TENSORBUS_SOCKET.",
                quote(path.native()));
  }
}

}  // namespace

sockaddr_un socket_address(const std::filesystem::path& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::string& text = path.native();
  if (text.empty() || text.size() >= sizeof address.sun_path || text.find('\0') != std::string::npos) {
    throw invalid("a socket's path takes 1 to {} bytes, none of them zero, and {} has {}",
                  sizeof address.sun_path - 1, quote(text), text.size());
  }
  std::ranges::copy(text, std::begin(address.sun_path));
  return address;
}

std::filesystem::path path_of(int descriptor) { return fmt::format("{}{}", own_descriptors, descriptor); }

ShortAddress::ShortAddress(const std::filesystem::path& path) {
  constexpr std::size_t longest_name = 80;
  if (path.native().size() < sizeof address.sun_path || path.filename().native().size() > longest_name ||
      path.native().find('\0') != std::string::npos) {
    address = socket_address(path);
    return;
  }
  folder = Fd(open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  // Without the folder, the address leads nowhere, just as the path does.
  if (!folder && errno != ENOENT) throw file_failure("open", path.parent_path());
  address = socket_address(path_of(folder.get()) / path.filename());
}

std::filesystem::path bound_path(const Fd& socket) {
  sockaddr_un address{};
  socklen_t length = sizeof address - 1;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  const std::string_view path = address.sun_path;
  return path.starts_with(own_descriptors) ? "" : path;
}

Fd stream_socket() {
  Fd made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!made) throw system_failure("make a socket");
  return made;
}

Fd connect_if_listening(const std::filesystem::path& path) {
  Fd socket = stream_socket();
  const timeval patience{.tv_sec = connect_patience.count(), .tv_usec = 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  const ShortAddress address(path);
  if (TEMP_FAILURE_RETRY(connect(socket.get(), address.get(), sizeof address.address)) == 0) return socket;
  if (errno == ENOENT || errno == ECONNREFUSED) return {};
  throw file_failure("connect to", path);
}

bool has_option(const Fd& file, int option, int value) {
  int found = 0;
  socklen_t size = sizeof found;
  return getsockopt(file.get(), SOL_SOCKET, option, &found, &size) == 0 && found == value;
}

bool is_unix_stream(const Fd& file) {
  return has_option(file, SO_DOMAIN, AF_UNIX) && has_option(file, SO_TYPE, SOCK_STREAM);
}

int poll_for(int descriptor, short events, std::chrono::milliseconds patience) {
  pollfd watched{descriptor, events, 0};
  TEMP_FAILURE_RETRY(poll(&watched, 1, static_cast<int>(patience.count())));
  return watched.revents;
}

std::string environment(const char* variable) {
  const char* value = secure_getenv(variable);
  return value == nullptr ? "" : value;
}

std::filesystem::path configured_socket_path() { return environment("TENSORBUS_SOCKET"); }

std::filesystem::path default_socket_path() {
  const std::string job = environment("SLURM_JOB_ID");
  const std::filesystem::path directory = default_directory(!job.empty());
  make_private_directory(directory);
  if (job.empty()) return directory / "bus.sock";
  if (!std::ranges::all_of(job, [](unsigned char letter) { return std::isalnum(letter) != 0; })) {
    throw invalid("SLURM_JOB_ID is {}, which is no job id", quote(job));
  }
  return directory / fmt::format("job-{}.sock", job);
}

}  // namespace tensorbus::base
