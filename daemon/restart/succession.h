#pragma once

#include <memory>
#include <span>

#include "daemon/restart/restorer.h"
#include "daemon/server/reclaimer.h"

namespace tensorbus::restart {

// This broker's place between the last one and the next.
class Succession {
 public:
  Succession(Inheritance inheritance, Program program);

  Journal& journal() { return journal_; }
  Lineage& lineage() { return lineage_; }
  [[nodiscard]] bool is_first() const { return is_first_; }
  [[nodiscard]] bool is_upgrade() const { return inheritance_.is_upgrade; }

  // Fills an empty registry with what the last broker left, and starts the journal. Null if there was none.
  std::unique_ptr<Restorer> take_over(core::Registry& registry, server::Reclaimer& reclaimer);
  void report_ready() { store_.report_ready(); }
  // Throws Error, and then the old journal goes on.
  void rewrite_journal(core::Registry& registry);

  // Throws Error unless hand_over() is likely to work.
  void check_successor() const;
  // Becomes the program on disk. It returns only by throwing Error, and then this broker can go on.
  [[noreturn]] void hand_over(core::Registry& registry, std::span<server::Session* const> sessions,
                              const std::map<core::PeerId, proto::SharedFd>& ghosts, int listener);

 private:
  Inheritance inheritance_;
  Program program_;
  Store store_;
  Journal journal_;
  bool is_first_;
  Lineage lineage_;
};

// Charges the host's inherited segments for the memory that they have now.
void measure_inherited(core::Registry& registry);

}  // namespace tensorbus::restart
