#include "daemon/core/pages.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/system_limits.h"

namespace tensorbus::core {
namespace {

using proto::piece_bytes;

std::size_t pages_in_a_piece() { return piece_bytes / base::page_bytes(); }

}  // namespace

template <typename Visit>
void Pages::for_each_piece(Extent extent, const Visit& visit) {
  const std::uint64_t page = base::page_bytes();
  for (std::uint64_t begin = extent.begin; begin < extent.end;) {
    const std::uint64_t start = proto::round_down(begin, piece_bytes);
    const std::uint64_t end = std::min(extent.end, start + piece_bytes);
    visit(start / piece_bytes, (begin - start) / page, (end - start + page - 1) / page);
    begin = end;
  }
}

Pages::Mask Pages::mask_of(std::size_t first_page, std::size_t end_page) {
  return ~Mask() >> (Mask().size() - (end_page - first_page)) << first_page;
}

void Pages::append_runs(std::vector<Extent>& runs, std::uint64_t piece, const Mask& pages) {
  const auto append = [&](std::uint64_t begin, std::uint64_t bytes) {
    if (runs.empty() || runs.back().end != begin) runs.push_back({begin, begin});
    runs.back().end += bytes;
  };
  std::size_t left = pages.count();
  if (left == pages_in_a_piece()) return append(piece * piece_bytes, piece_bytes);
  for (std::size_t page = 0; left > 0; ++page) {
    if (!pages[page]) continue;
    append(piece * piece_bytes + page * base::page_bytes(), base::page_bytes());
    --left;
  }
}

std::uint64_t Pages::missing(Extent extent) const {
  std::uint64_t pages = 0;
  for_each_piece(extent, [&](std::uint64_t piece, std::size_t first, std::size_t end) {
    const auto found = pieces_.find(piece);
    const Mask lacking =
        found == pieces_.end() ? mask_of(first, end) : mask_of(first, end) & ~found->second.reserved;
    if (lacking.any()) pages += lacking.count();
  });
  return pages * base::page_bytes();
}

bool Pages::has_pieces_of(Extent extent) const {
  const proto::Pieces touched = proto::Pieces::covering(extent.begin, extent.bytes());
  return std::cmp_equal(std::distance(pieces_.lower_bound(touched.first), pieces_.lower_bound(touched.end())),
                        touched.count);
}

void Pages::reserve(Extent extent) {
  reserved_pages_ += missing(extent) / base::page_bytes();
  for_each_piece(extent, [&](std::uint64_t piece, std::size_t first, std::size_t end) {
    pieces_[piece].reserved |= mask_of(first, end);
  });
}

void Pages::give_up(Extent extent) {
  for_each_piece(extent, [&](std::uint64_t piece, std::size_t first, std::size_t end) {
    const auto found = pieces_.find(piece);
    if (found == pieces_.end()) return;
    Mask& reserved = found->second.reserved;
    reserved_pages_ -= (reserved & mask_of(first, end)).count();
    reserved &= ~mask_of(first, end);
    if (reserved.none()) pieces_.erase(found);
  });
}

std::uint64_t Pages::reserved_bytes() const { return reserved_pages_ * base::page_bytes(); }

std::vector<Extent> Pages::reserved() const {
  std::vector<Extent> runs;
  for (const auto& [index, piece] : pieces_) append_runs(runs, index, piece.reserved);
  return runs;
}

void Pages::count(Extent storage, std::int32_t change) {
  for_each_piece(storage, [&](std::uint64_t index, std::size_t first, std::size_t end) {
    Piece& piece = pieces_.at(index);
    if (end - first == pages_in_a_piece()) {
      piece.covering_storages += change;
      return;
    }
    if (piece.counts.size() < end) piece.counts.resize(end);
    for (std::size_t page = first; page < end; ++page)
      piece.partly_used[page] = (piece.counts[page] += change) > 0;
  });
}

bool Pages::has_storages(Extent extent) const {
  bool has_any = false;
  for_each_piece(extent, [&](std::uint64_t piece, std::size_t first, std::size_t end) {
    const auto found = pieces_.find(piece);
    has_any = has_any || (found != pieces_.end() && (found->second.used() & mask_of(first, end)).any());
  });
  return has_any;
}

std::vector<Extent> Pages::spare(Extent extent) const {
  std::vector<Extent> runs;
  const proto::Pieces touched = proto::Pieces::covering(extent.begin, extent.bytes());
  for (const auto& [index, piece] :
       std::ranges::subrange(pieces_.lower_bound(touched.first), pieces_.lower_bound(touched.end()))) {
    if (2 * piece.used().count() < piece.reserved.count())
      append_runs(runs, index, piece.reserved & ~piece.used());
  }
  return runs;
}

}  // namespace tensorbus::core
