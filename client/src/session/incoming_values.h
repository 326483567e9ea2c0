#pragma once

#include <functional>
#include <vector>

#include "client/src/session/connection.h"

namespace tensorbus::detail {

// The values that a call brought. It holds storages, so declare it before the lock.
class IncomingValues {
 public:
  enum class Gpus : std::uint8_t { open, leave_unopened };

  // Values that cannot be used go back to `source`.
  explicit IncomingValues(Connection& connection, const Endpoint* source = nullptr)
      : connection_(connection), source_(source) {}

  // Makes the call, and takes over the holds of its reply. It calls again if the broker first wants to know
  // that this process sees a GPU.
  void fetch(Lock& lock, const std::function<wire::Reply()>& call, Gpus gpus = Gpus::open);

  [[nodiscard]] const wire::Reply& reply() const { return reply_; }
  // Builds the trees, which takes time, and so releases the lock meanwhile. Declare `values` before the lock.
  void unpack_into(Lock& lock, std::vector<Value>& values);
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
  // Those values go to the front of their queue.
  void give_back(std::size_t first, std::size_t end);

  Connection& connection_;
  const Endpoint* source_;
  wire::Reply reply_;
  std::vector<Table> tables_;
  std::size_t usable_ = 0;  // So many tables, from the first.
};

}  // namespace tensorbus::detail
