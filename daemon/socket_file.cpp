#include "daemon/socket_file.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/errors.h"
#include "base/text.h"
#include "base/unix_socket.h"

namespace tensorbus::daemon {
namespace {

using base::Fd;

ino_t inode_at(const std::filesystem::path& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

// A broker whose keeper has just been killed listens for a moment longer.
bool has_listener_that_stays(const std::filesystem::path& path) {
  const Fd connection = base::connect_if_listening(path);
  if (connection) base::poll_for(connection.get(), 0, std::chrono::seconds(1));
  return connection && base::connect_if_listening(path);
}

}  // namespace

SocketFile::SocketFile(std::filesystem::path path, std::optional<gid_t> group) : path_(std::move(path)) {
  std::ignore = base::ShortAddress(path_);
  if (path_.has_parent_path()) std::filesystem::create_directories(path_.parent_path());
  take_lock();
  remove_stale_socket();
  listen(group);
}

// The lock file stays: if it went, two brokers could each lock a file of that name.
SocketFile::~SocketFile() {
  // systemd takes a path over without asking.
  if (inode_at(path_) == inode_) unlink(path_.c_str());
}

void SocketFile::take_lock() {
  const std::filesystem::path lock_path = path_.native() + ".lock";
  if (!Fd(open(lock_path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR))) {
    throw base::file_failure("create", lock_path);
  }
  lock_ = boost::interprocess::file_lock(lock_path.c_str());
  // The second test is for a lock file that a cleaner of temporary files has removed.
  if (!lock_.try_lock() || has_listener_that_stays(path_)) {
    throw SocketTaken(fmt::format("a broker is already running at {}", base::quote(path_.native())));
  }
}

void SocketFile::remove_stale_socket() const {
  const auto status = std::filesystem::symlink_status(path_);
  if (!exists(status)) return;
  if (!is_socket(status)) throw base::invalid("{} exists, and is not a socket", base::quote(path_.native()));
  std::filesystem::remove(path_);
}

void SocketFile::listen(std::optional<gid_t> group) {
  socket_ = base::stream_socket();
  const base::ShortAddress address(path_);
  const mode_t mode = S_IRUSR | S_IWUSR | (group ? S_IRGRP | S_IWGRP : 0);
  if (bind(socket_.get(), address.get(), sizeof address.address) != 0 || chmod(path_.c_str(), mode) != 0) {
    throw base::file_failure("create the socket", path_);
  }
  if (group && chown(path_.c_str(), static_cast<uid_t>(-1), *group) != 0)
    throw base::file_failure("set the group of", path_);
  if (::listen(socket_.get(), SOMAXCONN) != 0) {
    throw base::file_failure("listen at", path_);
  }
  inode_ = inode_at(path_);
}

}  // namespace tensorbus::daemon
