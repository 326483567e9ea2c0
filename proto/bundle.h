#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/ids.h"
#include "proto/layout.h"
#include "proto/tables.h"
#include "proto/tensorbus.pb.h"

// Writes and reads the two tables of a bundle. Readers trust nothing, and throw ProtocolError.
namespace tensorbus::proto {

template <typename Number>
std::span<const Number> span_of(const google::protobuf::RepeatedField<Number>& field) {
  return {field.data(), static_cast<std::size_t>(field.size())};
}

inline Id128 read_id(const wire::Id& id) { return {id.high(), id.low()}; }

inline void write_id(wire::Id& target, Id128 id) {
  target.set_high(id.high);
  target.set_low(id.low);
}

void write_storage(wire::StorageRecord& record, const StorageSpec& storage);
StorageSpec read_storage(const wire::StorageRecord& record);

// Both are for a run of whole pages.
void write_pages(wire::Pieces& pieces, SegmentId segment, Extent pages);
Extent read_pages(const wire::Pieces& pieces);

void append_record(std::string& table, const google::protobuf::MessageLite& record);

// Gives a tree's nodes, parents first. Each has been checked: its kind, its text, its place in the tree,
// and its view against its storage.
class TreeReader {
 public:
  // Both arguments must outlive the reader.
  TreeReader(std::string_view nodes, std::span<const StorageSpec> storages);

  [[nodiscard]] bool done() const { return count_ > 0 && open_.empty(); }
  // The node is valid until the next call.
  const wire::Node& next();

 private:
  struct Container {
    std::size_t missing;
    bool is_dict;
  };

  void take_place_in_parent();
  // Returns the number of children.
  [[nodiscard]] std::size_t check_node() const;
  [[nodiscard]] const StorageSpec& storage_of_node() const;
  void check_tensor() const;

  std::string_view rest_;
  std::span<const StorageSpec> storages_;
  std::vector<Container> open_;
  std::size_t count_ = 0;
  wire::Node node_;
};

}  // namespace tensorbus::proto
