#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <vector>

#include "proto/layout.h"
#include "proto/limits.h"

namespace tensorbus::core {

using proto::Extent;

// Which pages of a host's segment are reserved, and which have a storage in them. An extent stands for all
// the pages that it touches.
class Pages {
 public:
  // The bytes of those that are not reserved.
  [[nodiscard]] std::uint64_t missing(Extent extent) const;
  // Whether each piece that it touches has a reserved page.
  [[nodiscard]] bool has_pieces_of(Extent extent) const;
  void reserve(Extent extent);
  void give_up(Extent extent);
  [[nodiscard]] std::uint64_t reserved_bytes() const;
  // In order.
  [[nodiscard]] std::vector<Extent> reserved() const;

  // The pages must be reserved.
  void occupy(Extent storage) { count(storage, 1); }
  void vacate(Extent storage) { count(storage, -1); }
  [[nodiscard]] bool has_storages(Extent extent) const;
  // The reserved pages with no storage, in those pieces of the extent that are less than half in use. A piece
  // that is fuller is left alone, so that it stays one huge page.
  [[nodiscard]] std::vector<Extent> spare(Extent extent) const;

 private:
  using Mask = std::bitset<proto::piece_bytes / 4096>;

  struct Piece {
    Mask reserved;
    Mask partly_used;                  // The pages whose count is not 0.
    std::vector<std::int32_t> counts;  // For each page, of the storages that cover only part of the piece.
    std::int32_t covering_storages = 0;

    [[nodiscard]] Mask used() const { return covering_storages > 0 ? reserved : partly_used; }
  };

  // Calls `visit(piece, first_page, end_page)`.
  template <typename Visit>
  static void for_each_piece(Extent extent, const Visit& visit);
  static Mask mask_of(std::size_t first_page, std::size_t end_page);
  static void append_runs(std::vector<Extent>& runs, std::uint64_t piece, const Mask& pages);
  void count(Extent storage, std::int32_t change);

  std::map<std::uint64_t, Piece> pieces_;  // Those that have a reserved page.
  std::uint64_t reserved_pages_ = 0;
};

}  // namespace tensorbus::core
