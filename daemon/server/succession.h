#pragma once

#include <memory>
#include <optional>

#include "daemon/journal/journal.h"
#include "daemon/server/broker_state.h"
#include "daemon/server/reclaimer.h"
#include "daemon/store/files.h"

namespace tensorbus::server {

// This broker's place between the last one and the next.
//
// The broker acts only on what it has committed: before that it writes to no client, consumes no request,
// punches nothing and drops no descriptor. So a successor goes on from the last commit, and a crash differs
// from an upgrade only in who starts it.
class Succession {
 public:
  Succession(store::Inheritance inheritance, store::Program program);

  journal::Journal& journal() { return journal_; }
  store::Files& files() { return files_; }
  [[nodiscard]] bool is_first() const { return is_first_; }
  [[nodiscard]] bool is_upgrade() const { return inheritance_.is_upgrade; }

  // Fills an empty state with what the last broker left, and makes the first commit. Returns the calls that
  // were waiting, oldest first. All inherited files that are not claimed by then are dropped.
  std::vector<core::Call> take_over(BrokerState& state);
  void report_ready() { store_.report_ready(); }

  // Commits all changes. Then it shows them on the boards, and gives back the memory and the descriptors that
  // they have freed.
  void commit();
  // Does what should not wait for the next commit, and replaces a journal that has outgrown its state.
  void end_turn(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  // Becomes the program on disk. It returns only by throwing Error, and then this broker can go on.
  [[noreturn]] void hand_over(int listener);

 private:
  journal::Contents read_inherited();
  void rewrite_journal();

  store::Inheritance inheritance_;
  store::Program program_;
  bool is_first_;
  store::Store store_;
  store::Files files_;
  journal::Journal journal_;
  Reclaimer reclaimer_;  // It ends before the files that it punches.
  BrokerState* state_ = nullptr;
  std::uint64_t snapshot_bytes_ = 0;
  core::Time next_tidying_;
};

}  // namespace tensorbus::server
