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

std::filesystem::path default_directory() {
  // su and batch schedulers pass on an XDG_RUNTIME_DIR that is another user's, or another machine's.
  const std::filesystem::path runtime = environment("XDG_RUNTIME_DIR");
  struct stat status {};
  if (runtime.is_absolute() && stat(runtime.c_str(), &status) == 0 && status.st_uid == geteuid()) {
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

std::optional<Fd> connect_with(Fd socket, const std::filesystem::path& path) {
  const sockaddr_un address = socket_address(path);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(connect(socket.get(), generic, sizeof address)) == 0) return socket;
  if (errno == ENOENT || errno == ECONNREFUSED) return Fd();
  if (errno == EAGAIN) return std::nullopt;
  throw file_failure("connect to", path);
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

Fd stream_socket() {
  Fd made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!made) throw system_failure("make a socket");
  return made;
}

Fd connect_if_listening(const std::filesystem::path& path) {
  Fd socket = stream_socket();
  const timeval patience{.tv_sec = connect_patience.count(), .tv_usec = 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  if (std::optional<Fd> connected = connect_with(std::move(socket), path)) return std::move(*connected);
  throw system_failure("connect to " + quote(path.native()), EAGAIN);
}

std::optional<Fd> connect_without_waiting(const std::filesystem::path& path) {
  Fd socket = stream_socket();
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  return connect_with(std::move(socket), path);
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
  const std::filesystem::path directory = default_directory();
  make_private_directory(directory);
  const std::string job = environment("SLURM_JOB_ID");
  if (job.empty()) return directory / "bus.sock";
  if (!std::ranges::all_of(job, [](unsigned char letter) { return std::isalnum(letter) != 0; })) {
    throw invalid("SLURM_JOB_ID is {}, which is no job id", quote(job));
  }
  return directory / fmt::format("job-{}.sock", job);
}

}  // namespace tensorbus::base
