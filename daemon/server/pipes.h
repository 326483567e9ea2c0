#pragma once

#include <map>
#include <optional>
#include <string>

#include "daemon/core/tickets.h"
#include "daemon/journal/contents.h"
#include "daemon/journal/gatherer.h"

namespace tensorbus::server {

// Ends the tickets that were written to a pipe, once no process can read that pipe.
//
// The kernel knows, whether or not the readers are clients. But it tells only a writer, and one that stayed
// would hide the end of file. So the broker keeps an O_PATH descriptor, which is neither end, and opens that
// for a moment from time to time. For a pair of sockets, it asks whether the reading one still exists.
class Pipes {
 public:
  Pipes(core::Tickets& tickets, journal::Gatherer& recorder) : tickets_(tickets), recorder_(recorder) {}

  // Takes what a WatchPipe has. Returns the pipe's number, which is the same for all who add it. Throws
  // Error.
  std::uint64_t add(const base::SharedFd& file, std::uint32_t socket, core::Time now);
  [[nodiscard]] bool contains(std::uint64_t number) const { return pipes_.contains(number); }
  [[nodiscard]] bool has_lost_its_readers(std::uint64_t number) const {
    return number != 0 && number <= last_number_ && !contains(number);
  }
  // Those with no ticket are looked at only after this, so that an idle broker sleeps.
  void look_at_all_soon(core::Time now);

  void advance(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const { return next_look_; }

  void save(journal::Gatherer& recorder) const;
  void restore(core::Restorer& restorer, const journal::Contents& contents);

 private:
  struct Pipe {
    Pipe(base::SharedFd its_file, std::uint32_t its_socket);

    // Throws Error if that cannot be told.
    [[nodiscard]] bool has_readers() const;

    base::SharedFd file;
    std::uint32_t socket;
    std::string identity;
  };

  void insert(std::uint64_t number, Pipe pipe);
  void look_at(std::uint64_t number);
  void record(journal::Gatherer& recorder, std::uint64_t number) const;

  core::Tickets& tickets_;
  journal::Gatherer& recorder_;
  std::map<std::uint64_t, Pipe> pipes_;
  std::map<std::string, std::uint64_t> numbers_;  // By identity.
  std::uint64_t last_number_ = 0;
  std::optional<core::Time> next_look_;
  bool looks_at_all_ = false;
};

}  // namespace tensorbus::server
