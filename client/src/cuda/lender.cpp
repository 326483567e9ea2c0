#include "client/src/cuda/lender.h"

namespace tensorbus::cuda {

std::optional<proto::SegmentId> Lender::segment_of(std::uint64_t block) const {
  const auto first = by_place_.lower_bound({block, 0, 0, {}});
  if (first == by_place_.end() || std::get<0>(first->first) != block) return std::nullopt;
  return first->second;
}

std::optional<proto::StorageId> Lender::loan_of(std::uint64_t block, std::uint64_t offset,
                                                std::uint64_t bytes) const {
  // A connection's ids only increase.
  const auto after = by_place_.lower_bound({block, offset, bytes + 1, {}});
  if (after == by_place_.begin()) return std::nullopt;
  const Place& latest = std::prev(after)->first;
  const proto::StorageId id = std::get<proto::StorageId>(latest);
  return latest == Place{block, offset, bytes, id} ? std::optional(id) : std::nullopt;
}

void Lender::add(Loan loan) {
  by_place_.emplace(place_of(loan), loan.spec.segment);
  const proto::StorageId id = loan.spec.id;
  loans_.emplace(id, std::move(loan));
}

std::optional<Lender::Ended> Lender::end(proto::StorageId id) {
  const auto ended = loans_.extract(id);
  if (ended.empty()) return std::nullopt;
  by_place_.erase(place_of(ended.mapped()));
  const bool was_last = !segment_of(ended.mapped().block);
  return Ended{std::move(ended.mapped()), was_last};
}

}  // namespace tensorbus::cuda
