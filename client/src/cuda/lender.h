#pragma once

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

#include "proto/ids.h"

namespace tensorbus::cuda {

// The memory that this process has lent to a broker in place. The connection's lock guards it.
class Lender {
 public:
  struct Loan {
    std::uint64_t block = 0;  // Its serial.
    proto::StorageSpec spec;
    std::shared_ptr<const void> owner;
    // A connection that closed would tell the borrowers that the memory has gone.
    std::shared_ptr<const void> connection;
  };

  struct Ended {
    Loan loan;
    bool was_last_of_block;
  };

  // The segment that stands for a block, while any of that is lent.
  [[nodiscard]] std::optional<proto::SegmentId> segment_of(std::uint64_t block) const;
  // The latest loan of just these bytes.
  [[nodiscard]] std::optional<proto::StorageId> loan_of(std::uint64_t block, std::uint64_t offset,
                                                        std::uint64_t bytes) const;

  [[nodiscard]] const std::map<proto::StorageId, Loan>& loans() const { return loans_; }

  void add(Loan loan);
  // Nothing if the storage is no loan.
  std::optional<Ended> end(proto::StorageId id);
  // Leaks the loans. Ending them would free GPU memory, which only the parent can do.
  void after_fork_in_child() {
    if (!loans_.empty()) std::ignore = std::make_unique<Lender>(std::exchange(*this, {})).release();
  }

 private:
  using Place = std::tuple<std::uint64_t, std::uint64_t, std::uint64_t, proto::StorageId>;

  static Place place_of(const Loan& loan) {
    return {loan.block, loan.spec.offset, loan.spec.bytes, loan.spec.id};
  }

  std::map<proto::StorageId, Loan> loans_;
  std::map<Place, proto::SegmentId> by_place_;
};

}  // namespace tensorbus::cuda
