#pragma once

#include <filesystem>
#include <mutex>
#include <span>

#include "client/src/lanes/board_users.h"
#include "client/src/session/housekeeper.h"
#include "client/src/session/open_requests.h"

namespace tensorbus::detail {

// A process's one connection to a broker. Every Bus, handle and storage keeps it alive.
//
// It owns the one mutex and the parts that this guards, hands each event to its part, and takes the parts
// through a fork in order.
class Connection final : public StorageHome, private LinkOwner {
 public:
  Connection(base::Fd socket, std::filesystem::path path)
      : path_(std::move(path)), link_(mutex_, *this, std::move(socket)) {}
  // The connection that a storage on a bus is from.
  static Connection& of(const StorageState& storage) { return static_cast<Connection&>(*storage.home); }

  // False if the socket closes before the broker has said anything. Throws Error.
  bool greet() EXCLUDES(connection_lock);
  // For a connection that no other thread can reach any more. If the first fails, it must not be destroyed.
  // The second sends what is left, so that the broker does not take a GPU's storages for those of a dying
  // process.
  bool stop() EXCLUDES(connection_lock) { return housekeeper_.stop(); }
  void say_last_words() EXCLUDES(connection_lock) { housekeeper_.send_drops(); }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t broker_id() const { return broker_id_; }

  void set_label(std::string_view label) REQUIRES(connection_lock);

  ConnectionMutex& mutex() { return mutex_; }
  Link& link() { return link_; }
  Memory& memory() { return memory_; }
  Handles& handles() REQUIRES(connection_lock) { return handles_; }
  BoardUsers& board_users() REQUIRES(connection_lock) { return board_users_; }
  OpenRequests& requests() REQUIRES(connection_lock) { return requests_; }
  Housekeeper& housekeeper() { return housekeeper_; }

  void note_dropped(proto::StorageId id, std::uint64_t shared_bytes) noexcept override {
    housekeeper_.drop_storage(id, shared_bytes);
  }

  void before_fork() noexcept ACQUIRE(connection_lock) UNCHECKED_LOCKING;
  void after_fork_in_parent() noexcept RELEASE(connection_lock) UNCHECKED_LOCKING;
  void after_fork_in_child() noexcept RELEASE(connection_lock) UNCHECKED_LOCKING;

 private:
  void on_call() override REQUIRES(connection_lock);
  void on_request() override REQUIRES(connection_lock) { memory_.queue_releases(); }
  void on_chore() override { housekeeper_.note_chore(); }
  void on_event(const wire::Event& event, base::Fd descriptor) override REQUIRES(connection_lock);
  void keep_handle(proto::HandleId source) override REQUIRES(connection_lock) { handles_.begin_call(source); }
  void let_go_of_handle(proto::HandleId source) override REQUIRES(connection_lock) {
    handles_.end_call(source);
  }
  void on_late_reply(wire::Reply& reply, proto::HandleId source) override REQUIRES(connection_lock) {
    memory_.decline(reply, source);
  }
  void on_waits_ended() override REQUIRES(connection_lock) { board_users_.wake_waits(); }
  void on_lost() override REQUIRES(connection_lock);

  void on_freed(const wire::Freed& freed) REQUIRES(connection_lock);
  void ask_for_childs_holds() REQUIRES(connection_lock);

  const std::filesystem::path path_;
  std::uint64_t broker_id_ = 0;  // Set before the connection is shared.
  std::string label_ GUARDED_BY(connection_lock);
  bool is_greeted_ GUARDED_BY(connection_lock) = false;

  ConnectionMutex mutex_;
  Link link_;
  Memory memory_{link_, *this};
  Trimmer trimmer_{memory_};
  BoardUsers board_users_ GUARDED_BY(connection_lock){memory_};
  Handles handles_ GUARDED_BY(connection_lock){link_};
  OpenRequests requests_ GUARDED_BY(connection_lock){memory_, handles_, board_users_};
  Housekeeper housekeeper_{memory_, handles_, trimmer_};
};

}  // namespace tensorbus::detail
