#pragma once

#include <functional>
#include <vector>

#include <tensorbus/value.h>

#include "client/src/memory/memory.h"
#include "proto/board.h"

namespace tensorbus::detail {

// The values that a call brings. One that cannot be used is reported by a call of its own, and takes no other
// with it.
class IncomingValues {
 public:
  enum class Gpus : std::uint8_t { open, leave_unopened };

  // Values that are not used go back to the handle `source`, unless that is 0.
  explicit IncomingValues(Memory& memory, proto::HandleId source = 0) : memory_(memory), source_(source) {}

  // Makes the call, and takes over the holds of its reply. It calls again if the broker first wants to know
  // that this process sees a GPU.
  void fetch(const std::function<wire::Reply()>& call, Gpus gpus = Gpus::open) REQUIRES(connection_lock);
  // For a value on a board, as BoardUser::Taker. It leaves the value unless all its segments are mapped.
  bool take(const proto::LaneEntry& copy, const std::function<bool()>& take_slot) REQUIRES(connection_lock);
  // Builds the trees, which takes time, and so releases the lock meanwhile.
  std::vector<Value> decode() REQUIRES(connection_lock);

  [[nodiscard]] std::size_t count() const { return tables_.size(); }
  // Its bundles have lost their nodes and metadata.
  [[nodiscard]] const wire::Reply& reply() const { return reply_; }
  [[nodiscard]] const std::string& metadata(std::size_t index) const { return tables_.at(index).metadata; }
  // After an error: the first value was at fault, and has not gone back.
  [[nodiscard]] bool has_spoiled_first() const { return has_spoiled_first_; }
  // Those of the first bundle.
  [[nodiscard]] const std::vector<SharedStorage>& storages() const { return tables_.at(0).storages; }

 private:
  struct Table {
    std::vector<proto::StorageSpec> specs;
    std::vector<SharedStorage> storages{};
    std::string nodes{};
    std::string metadata{};
  };

  void see_devices() REQUIRES(connection_lock);
  void map_missing_segments() REQUIRES(connection_lock);
  void adopt() REQUIRES(connection_lock);
  void obtain_storages(Table& table) REQUIRES(connection_lock);
  void prepare() REQUIRES(connection_lock);
  // Those values go to the front of their queue.
  void give_back(std::size_t first, std::size_t end) REQUIRES(connection_lock);

  Memory& memory_;
  proto::HandleId source_;
  wire::Reply reply_;
  std::vector<Table> tables_;
  std::size_t taken_bytes_ = 0;
  std::size_t usable_ = 0;  // So many tables, from the first.
  bool has_spoiled_first_ = false;
};

}  // namespace tensorbus::detail
