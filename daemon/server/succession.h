#pragma once

#include <memory>
#include <span>

#include "daemon/journal/journal.h"
#include "daemon/server/handover.h"
#include "daemon/server/reclaimer.h"

namespace tensorbus::server {

// This broker's place between the last one and the next.
class Succession {
 public:
  Succession(store::Inheritance inheritance, store::Program program);

  journal::Journal& journal() { return journal_; }
  journal::Lineage& lineage() { return lineage_; }
  [[nodiscard]] bool is_first() const { return is_first_; }
  [[nodiscard]] bool is_upgrade() const { return inheritance_.is_upgrade; }

  // Fills an empty registry with what the last broker left, and starts the journal. Null if there was none.
  std::unique_ptr<Handover> take_over(core::Registry& registry, Reclaimer& reclaimer);
  void report_ready() { store_.report_ready(); }
  // Throws Error, and then the old journal goes on.
  void rewrite_journal(core::Registry& registry);

  // Throws Error unless hand_over() is likely to work.
  void check_successor() const;
  // Becomes the program on disk. It returns only by throwing Error, and then this broker can go on.
  [[noreturn]] void hand_over(core::Registry& registry, std::span<Session* const> sessions,
                              const std::map<core::PeerId, int>& ghosts, int listener);

 private:
  store::Inheritance inheritance_;
  store::Program program_;
  store::Store store_;
  journal::Journal journal_;
  bool is_first_;
  journal::Lineage lineage_;
};

// Charges the host's inherited segments for the memory that they have now.
void measure_inherited(core::Registry& registry);

}  // namespace tensorbus::server
