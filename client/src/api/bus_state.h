#pragma once

#include <map>
#include <memory>
#include <string>

#include "client/src/session/connection.h"
#include "proto/bundle.h"

// What lies behind the public Bus, Channel and Subscription.
namespace tensorbus::detail {

struct BusState {
  BusState(std::shared_ptr<Connection> shared_connection, std::filesystem::path socket_path)
      : connection(std::move(shared_connection)), socket(std::move(socket_path)) {}
  BusState(const BusState&) = delete;
  BusState& operator=(const BusState&) = delete;
  ~BusState() { connection->close_endpoints_of(connection->lock(), *this); }

  // Throws closed or broker_lost.
  [[nodiscard]] Lock lock_for_call() const {
    Lock lock = connection->lock_for_call();
    if (closed) throw base::error(ErrorCode::closed, "this Bus is closed");
    return lock;
  }

  void check_open() const { std::ignore = lock_for_call(); }

  // For a call that never waits for another client, and brings no value. It is made again after a crash.
  wire::Reply call(wire::Request& request, std::span<const SharedStorage> mentioned = {}) const {
    Lock lock = lock_for_call();
    if ((request.has_put() || request.has_delete_name()) && connection->has_feature(proto::feature_rejoin))
      proto::write_id(*request.mutable_token(), connection->ledger(lock).mint_id());
    return despite_crashes([&] { return connection->call(lock, request, mentioned); });
  }

  const std::shared_ptr<Connection> connection;
  const std::filesystem::path socket;

  // The connection's lock guards these.
  bool closed = false;
  std::map<std::string, std::shared_ptr<Endpoint>, std::less<>> publishers;
};

struct HandleState {
  HandleState(std::shared_ptr<BusState> opener, std::shared_ptr<Endpoint> opened)
      : bus(std::move(opener)), endpoint(std::move(opened)) {}
  HandleState(const HandleState&) = delete;
  HandleState& operator=(const HandleState&) = delete;
  ~HandleState() { close(); }

  void close() const { bus->connection->close_endpoint(bus->connection->lock(), *endpoint); }

  const std::shared_ptr<BusState> bus;
  const std::shared_ptr<Endpoint> endpoint;
};

}  // namespace tensorbus::detail
