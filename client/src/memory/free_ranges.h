#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace tensorbus::detail {

struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] std::uint64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Ranges that do not overlap. Neighbours merge.
class FreeRanges {
 public:
  void insert(Range range);
  // The range must lie within one of these.
  void erase(Range range);

  // An aligned place in a range that has little more than this size.
  [[nodiscard]] std::optional<std::uint64_t> best_fit(std::uint64_t size, std::uint64_t alignment) const;
  // Empty if no range ends there.
  [[nodiscard]] Range ending_at(std::uint64_t end) const;
  // The parts of them that lie in these bounds, in order.
  [[nodiscard]] std::vector<Range> within(Range bounds) const;
  // Smallest first.
  [[nodiscard]] std::vector<Range> at_least(std::uint64_t size) const;

 private:
  using ByEnd = std::map<std::uint64_t, std::uint64_t>;

  void add(Range range);
  void remove(ByEnd::iterator entry);
  void change(ByEnd::iterator entry, Range range);

  ByEnd begin_by_end_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> sizes_and_begins_;
};

}  // namespace tensorbus::detail
