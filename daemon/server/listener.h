#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include <tensorbus/error.h>

#include "base/fd.h"

namespace tensorbus::server {

// Who may come in by the broker's socket.
class Listener {
 public:
  Listener(base::Fd socket, std::string path, std::optional<gid_t> group);

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  // Empty if nobody is waiting. Throws the reason if the one who was has been turned away.
  base::Fd accept();

 private:
  [[nodiscard]] bool is_welcome(const base::Fd& client) const;

  base::Fd socket_;
  std::string path_;
  std::optional<gid_t> group_;
  base::Fd spare_;  // Given up at the descriptor limit, to accept a client and tell it so.
};

// Says why, if there is a client, and returns whether there is.
bool turn_away(const base::Fd& client, const Error& reason);

}  // namespace tensorbus::server
