#include "daemon/store/store.h"

#include <sys/socket.h>

#include <thread>

#include "base/errors.h"
#include "base/passing.h"
#include "base/unix_socket.h"

namespace tensorbus::store {
namespace {

// systemd joins the names into one environment variable, and past 128 KiB no program starts with that.
constexpr std::size_t most_name_bytes_for_systemd = 127 << 10;

bool is_kind(const std::string& name, FileKind kind) { return name.starts_with(static_cast<char>(kind)); }

base::Fd connect_to_systemd() {
  const std::string path = base::environment("NOTIFY_SOCKET");
  if (path.empty()) throw base::invalid("--systemd needs $NOTIFY_SOCKET, which a unit of Type=notify sets");
  sockaddr_un address = base::socket_address(path);
  if (path.front() == '@') address.sun_path[0] = '\0';
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  base::Fd link(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!link || connect(link.get(), reinterpret_cast<const sockaddr*>(&address), length) != 0) {
    throw base::file_failure("connect to", path);
  }
  return link;
}

}  // namespace

Store::Store(Inheritance& inheritance) : link_(inheritance.take(keeper_name)), is_systemd_(!link_) {
  if (is_systemd_) link_ = connect_to_systemd();
  for (const auto& [name, file] : inheritance.files) {
    const bool may_be_missing =
        is_kind(name, FileKind::staged_segment) || is_kind(name, FileKind::in_transit);
    if (!(inheritance.is_upgrade && may_be_missing)) name_bytes_ += names_.insert(name).first->size() + 1;
  }
}

void Store::keep(const std::string& name, const base::Fd& file) {
  if (names_.contains(name)) return;
  // A journal always fits, since the broker cannot go on without it.
  if (is_systemd_ && name_bytes_ >= most_name_bytes_for_systemd && !is_kind(name, FileKind::journal) &&
      !is_kind(name, FileKind::tape)) {
    throw base::error(ErrorCode::unavailable,
                      "systemd can keep no more than the {} descriptors that the broker has. Delete "
                      "some readonly names, or run tensorbusd without --systemd.",
                      names_.size());
  }
  // Without FDPOLL=0, systemd drops a descriptor that polls as failed, as a GPU's may.
  if (!tell(fmt::format("FDSTORE=1\nFDPOLL=0\nFDNAME={}", name), &file)) {
    throw base::system_failure("put a descriptor in the broker's store");
  }
  names_.insert(name);
  name_bytes_ += name.size() + 1;
}

void Store::drop(const std::string& name) {
  if (!names_.contains(name) || !tell(fmt::format("FDSTOREREMOVE=1\nFDNAME={}", name))) return;
  names_.erase(name);
  name_bytes_ -= name.size() + 1;
}

void Store::report_ready() {
  if (!tell("READY=1")) throw base::system_failure("report that the broker is ready");
}

bool Store::tell(const std::string& message, const base::Fd* file) const {
  constexpr int attempts = 20;
  for (int attempt = 1; base::send_with(link_.get(), message, file, 0) < 0; ++attempt) {
    // The descriptors in flight may be those of a burst that the store is still reading.
    const bool store_has_gone = errno == EPIPE || errno == ECONNREFUSED || errno == ENOTCONN;
    if (store_has_gone || attempt == attempts) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void report_ready_to_systemd() {
  if (base::environment("NOTIFY_SOCKET").empty()) return;
  base::send_with(connect_to_systemd().get(), "READY=1", nullptr, 0);
}

}  // namespace tensorbus::store
