#include "client/src/lanes/board_users.h"

namespace tensorbus::detail {

BoardUser* BoardUsers::of(Handle& handle) {
  if (handle.board_user || !has_lanes() || handle.role == wire::Open::PUBLISHER ||
      handle.role == wire::Open::SUBSCRIBER)
    return handle.board_user.get();
  if (BoardUser* known = find(handle.serial)) {
    handle.board_user = known->shared_from_this();
    return known;
  }
  const auto remove = [this, serial = handle.serial](const BoardUser* user) {
    users_.erase(serial);
    delete user;
  };
  handle.board_user = {new BoardUser(memory_, after_values_), remove};
  return users_[handle.serial] = handle.board_user.get();
}

BoardUser* BoardUsers::find(std::uint64_t serial) const {
  const auto found = users_.find(serial);
  return found == users_.end() ? nullptr : found->second;
}

void BoardUsers::wake_waits() {
  for (const auto& [serial, user] : users_) user->wake_waits();
}

void BoardUsers::after_fork_in_child() {
  for (const auto& [serial, user] : users_) user->after_fork_in_child();
}

}  // namespace tensorbus::detail
