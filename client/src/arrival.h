#pragma once

#include <functional>
#include <vector>

#include "client/src/connection.h"

namespace tensorbus::detail {

// The values that a call brought. It holds storages, so declare it before the lock.
class Arrival {
 public:
  enum class Gpus : std::uint8_t { open, leave_unopened };

  // Values that cannot be used go back to `source`.
  explicit Arrival(Connection& connection, const Endpoint* source = nullptr)
      : connection_(connection), source_(source) {}

  // Makes the call, and takes over the holds of its reply. It calls again if the broker first wants to know
  // that this process sees a GPU.
  void fetch(Lock& lock, const std::function<wire::Reply()>& call, Gpus gpus = Gpus::open);

  [[nodiscard]] const wire::Reply& reply() const { return reply_; }
  // Builds the trees, which takes time, so call it without the lock.
  [[nodiscard]] std::vector<Value> values() const;
  // Those of the first bundle.
  [[nodiscard]] const std::vector<SharedStorage>& storages() const { return tables_.at(0).storages; }

 private:
  struct Table {
    std::vector<proto::StorageSpec> specs;
    std::vector<SharedStorage> storages{};
  };

  void see_devices(Lock& lock);
  void adopt(const Lock& lock);
  void prepare(Lock& lock);
  // Those from `first` on.
  void give_back(int first);

  Connection& connection_;
  const Endpoint* source_;
  wire::Reply reply_;
  std::vector<Table> tables_;
  std::size_t usable_ = 0;  // So many tables, from the first.
};

}  // namespace tensorbus::detail
