#pragma once

#include <span>
#include <vector>

#include "client/src/connection.h"

namespace tensorbus::detail {

// The values that a reply brought. It holds storages, so declare it before the lock.
class Arrival {
 public:
  // Takes over the reply's holds, all or none: if a value cannot be mapped, they all go back to `source`.
  // The lock must not have been released since the call returned.
  void adopt(Connection& connection, const Lock& lock, wire::Reply reply, const Endpoint* source = nullptr);

  [[nodiscard]] const wire::Reply& reply() const { return reply_; }
  // Builds the trees, which takes time, so call it without the lock.
  [[nodiscard]] std::vector<Value> values() const;

 private:
  struct Table {
    std::vector<proto::StorageSpec> specs;
    std::vector<SharedStorage> storages{};
  };

  wire::Reply reply_;
  std::vector<Table> tables_;
};

// The value that a bundle describes, over these storages.
Value unpack(const wire::Bundle& bundle, std::span<const proto::StorageSpec> specs,
             std::span<const SharedStorage> storages);

}  // namespace tensorbus::detail
