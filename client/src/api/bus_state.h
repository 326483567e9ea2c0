#pragma once

#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>

#include <tensorbus/bus.h>

#include "base/errors.h"
#include "client/src/session/connection.h"
#include "proto/bundle.h"

// What lies behind the public Bus, Channel and Subscription.
namespace tensorbus::detail {

struct BusState {
  BusState(std::shared_ptr<Connection> its_connection, std::filesystem::path socket_path)
      : connection(std::move(its_connection)),
        link(connection->link()),
        memory(connection->memory()),
        socket(std::move(socket_path)) {}
  BusState(const BusState&) = delete;
  BusState& operator=(const BusState&) = delete;
  ~BusState() {
    for (const auto& [topic, publisher] : publishers) connection->housekeeper().drop_handle(publisher->id);
  }

  static Bus make_bus(std::shared_ptr<Connection> connection, const std::filesystem::path& socket) {
    return Bus(std::make_shared<BusState>(std::move(connection), absolute(socket)));
  }

  static BusState& of(const Bus& bus) { return *bus.state_; }

  // Throws closed or broker_lost.
  void check_open() const EXCLUDES(connection_lock);
  // For a call that never waits for another client, and brings no value.
  wire::Reply call(wire::Request& request, std::span<const SharedStorage> mentioned = {}) const
      EXCLUDES(connection_lock);
  // One that ends when this Bus is closed.
  [[nodiscard]] Wait wait(Timeout timeout) const {
    return {timeout, [this]() REQUIRES(connection_lock) { return is_closed; }};
  }

  const std::shared_ptr<Connection> connection;
  Link& link;
  Memory& memory;
  const std::filesystem::path socket;
  bool is_closed GUARDED_BY(connection_lock) = false;
  std::map<std::string, SharedHandle, std::less<>> publishers GUARDED_BY(connection_lock);
};

// The lock, for a call of a Bus. Throws closed or broker_lost.
class SCOPED_LOCK BusLock {
 public:
  explicit BusLock(const BusState& bus) ACQUIRE(connection_lock) : lock_(bus.link) {
    if (bus.is_closed) throw base::error(ErrorCode::closed, "this Bus is closed");
  }
  ~BusLock() RELEASE() {}  // NOLINT(modernize-use-equals-default): the annotation needs a body.

 private:
  CallLock lock_;
};

inline void BusState::check_open() const { const BusLock lock(*this); }

inline wire::Reply BusState::call(wire::Request& request, std::span<const SharedStorage> mentioned) const {
  const BusLock lock(*this);
  memory.note_sent(mentioned);
  return link.call(request);
}

// The copies of one Channel, Subscription or Server share this, and the handle is closed with the last of
// them.
struct HandleOwner {
  HandleOwner(std::shared_ptr<BusState> opener, SharedHandle opened)
      : bus(std::move(opener)), handle(std::move(opened)) {}
  HandleOwner(const HandleOwner&) = delete;
  HandleOwner& operator=(const HandleOwner&) = delete;
  ~HandleOwner() {
    const bool is_clean = ends_cleanly && std::uncaught_exceptions() <= earlier_exceptions;
    bus->connection->housekeeper().drop_handle(handle->id,
                                               is_clean ? Handle::Ending::clean : Handle::Ending::abrupt);
  }

  const std::shared_ptr<BusState> bus;
  const SharedHandle handle;
  const int earlier_exceptions = std::uncaught_exceptions();
  bool ends_cleanly = true;
};

// Null for a storage that is on no bus.
inline Memory* memory_of(const StorageState& storage) {
  return storage.home ? &Connection::of(storage).memory() : nullptr;
}

}  // namespace tensorbus::detail
