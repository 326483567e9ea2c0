#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "client/src/memory/releases.h"
#include "proto/ids.h"

namespace tensorbus::detail {

// The storages that this process has from one broker: the one object of each id, and the holds that the
// broker counts for it. It keeps no object alive, touches no socket and reads no clock.
//
// It learns of an object's death only later, from note_dropped(). If the id arrives again meanwhile, it gets
// a second object, and the holds stay until both have been reported.
class StorageTable {
 public:
  using Object = std::shared_ptr<void>;

  explicit StorageTable(Releases& releases) : releases_(releases) {}

  proto::StorageId mint_id() { return {id_prefix_, ++last_id_}; }

  // False if its id is known as another storage's, or is one that this process has yet to mint.
  [[nodiscard]] bool agrees_with(const proto::StorageSpec& spec) const;
  // Null if there is none.
  [[nodiscard]] Object find(proto::StorageId id) const;

  // The id's object, from `make` if there is none. `holds` are those that came with it.
  template <typename Make>
  Object obtain(const proto::StorageSpec& spec, std::uint64_t holds, const Make& make) {
    Entry& entry = entries_.try_emplace(spec.id, Entry{spec}).first->second;
    entry.spec.bytes = std::max(entry.spec.bytes, spec.bytes);
    entry.holds += holds;
    if (Object alive = entry.object.lock()) return alive;
    Object fresh = make();
    entry.object = fresh;
    ++entry.objects;
    return fresh;
  }

  // For a storage in a request. The first request to mention it gives this process one hold.
  void note_sent(const proto::StorageSpec& spec);
  // Releases the holds with the id's last object. Returns the storage if the broker has never heard of it.
  std::optional<proto::StorageSpec> note_dropped(proto::StorageId id);

  // Notes as sent all the storages that a forked child inherits, and gives `send` their records, in tables
  // that each fit a frame.
  void send_inherited(const std::function<void(std::string&)>& send);

  // A child cannot use a GPU, and a loader's worker must not keep a GPU's memory.
  static bool is_inherited(const proto::StorageSpec& spec) { return spec.kind != StorageKind::cuda; }
  // The child has one hold on each inherited storage. Returns the objects of the others, which it forgets.
  std::vector<Object> after_fork_in_child();

 private:
  struct Entry {
    proto::StorageSpec spec;  // With the largest size that the broker knows.
    std::uint64_t holds = 0;
    std::weak_ptr<void> object{};
    std::size_t objects = 0;  // Those whose death has not been reported.
  };

  Releases& releases_;
  std::uint64_t id_prefix_ = proto::random_word();
  std::uint64_t last_id_ = 0;
  std::unordered_map<proto::StorageId, Entry, proto::IdHash> entries_;
};

}  // namespace tensorbus::detail
