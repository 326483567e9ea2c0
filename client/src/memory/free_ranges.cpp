#include "client/src/memory/free_ranges.h"

#include <algorithm>

#include "proto/limits.h"

namespace tensorbus::detail {

void FreeRanges::insert(Range range) {
  if (range.size() == 0) return;
  const auto before = begin_by_end_.find(range.begin);
  const auto after = begin_by_end_.upper_bound(range.end);
  const bool joins_before = before != begin_by_end_.end();
  const bool joins_after = after != begin_by_end_.end() && after->second == range.end;
  if (joins_before) range.begin = before->second;
  if (joins_after) range.end = after->first;

  if (joins_before && joins_after) remove(before);
  if (joins_after) return change(after, range);
  if (joins_before) return change(before, range);
  add(range);
}

void FreeRanges::erase(Range range) {
  if (range.size() == 0) return;
  const auto entry = begin_by_end_.lower_bound(range.end);
  const Range head{entry->second, range.begin};
  const Range tail{range.end, entry->first};
  if (tail.size() > 0) {
    change(entry, tail);
  } else {
    remove(entry);
  }
  if (head.size() > 0) add(head);
}

std::optional<std::uint64_t> FreeRanges::best_fit(std::uint64_t size, std::uint64_t alignment) const {
  // The smallest range that is large enough may be misaligned. One with room for any padding cannot be.
  for (const std::uint64_t least : {size, size + alignment - 1}) {
    const auto found = sizes_and_begins_.lower_bound({least, 0});
    if (found == sizes_and_begins_.end()) break;
    const auto [available, begin] = *found;
    const std::uint64_t aligned = proto::round_up(begin, alignment);
    if (aligned + size <= begin + available) return aligned;
  }
  return std::nullopt;
}

Range FreeRanges::ending_at(std::uint64_t end) const {
  const auto found = begin_by_end_.find(end);
  return {found == begin_by_end_.end() ? end : found->second, end};
}

std::vector<Range> FreeRanges::within(Range bounds) const {
  std::vector<Range> parts;
  for (auto next = begin_by_end_.upper_bound(bounds.begin);
       next != begin_by_end_.end() && next->second < bounds.end; ++next)
    parts.push_back({std::max(next->second, bounds.begin), std::min(next->first, bounds.end)});
  return parts;
}

std::vector<Range> FreeRanges::at_least(std::uint64_t size) const {
  std::vector<Range> ranges;
  for (auto next = sizes_and_begins_.lower_bound({size, 0}); next != sizes_and_begins_.end(); ++next) {
    ranges.push_back({next->second, next->second + next->first});
  }
  return ranges;
}

void FreeRanges::add(Range range) {
  begin_by_end_.emplace(range.end, range.begin);
  sizes_and_begins_.emplace(range.size(), range.begin);
}

void FreeRanges::remove(ByEnd::iterator entry) {
  sizes_and_begins_.erase({entry->first - entry->second, entry->second});
  begin_by_end_.erase(entry);
}

// Reuses both nodes, so the usual allocation and the usual free never call malloc.
void FreeRanges::change(ByEnd::iterator entry, Range range) {
  auto by_size = sizes_and_begins_.extract({entry->first - entry->second, entry->second});
  by_size.value() = {range.size(), range.begin};
  sizes_and_begins_.insert(std::move(by_size));
  auto by_end = begin_by_end_.extract(entry);
  by_end.key() = range.end;
  by_end.mapped() = range.begin;
  begin_by_end_.insert(std::move(by_end));
}

}  // namespace tensorbus::detail
