#pragma once

#include <map>
#include <string>

#include "daemon/core/registry.h"
#include "daemon/journal/journal.h"
#include "daemon/journal/lineage.h"
#include "daemon/server/session.h"

namespace tensorbus::journal {
class Route;
}

namespace tensorbus::journal {

// Writes a broker down as records. Restorer reads them.
class Saver {
 public:
  Saver(core::Registry& registry, Journal::Sink sink) : registry_(registry), sink_(std::move(sink)) {}

  // What outlasts a crash.
  void save_lasting(const Lineage& lineage);
  // The rest of the registry, for an upgrade. The sessions come after it.
  void save_rest();
  void save(server::Session& session);

  // The descriptors that the last two have mentioned, by name.
  [[nodiscard]] std::map<std::string, int> files() const;

 private:
  void save_segments();
  void save_names();
  void save_bindings();
  void save_ends();

  void save_segment_states();
  void save_storages();
  void save_holds();
  void save_claims();
  void save_routes();
  void save_queue(journal::Route& saved, const core::Queue& queue);
  void save_tickets();
  void save_departures();

  // Writes the bundle, unless that is done. Returns its number.
  std::uint64_t number_of(const core::SharedBundle& bundle);
  std::string name_in_transit(const base::Fd& file);

  core::Registry& registry_;
  Journal::Sink sink_;
  std::map<const core::Bundle*, std::uint64_t> bundles_;
  std::map<int, std::string> names_;
};

}  // namespace tensorbus::journal
