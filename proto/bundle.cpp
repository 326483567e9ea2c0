#include "proto/bundle.h"

#include <algorithm>
#include <limits>

#include <google/protobuf/io/coded_stream.h>

#include "base/errors.h"
#include "base/text.h"
#include "proto/layout.h"
#include "proto/limits.h"
#include "proto/names.h"
#include "proto/protocol_error.h"

namespace tensorbus::proto {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

void take_record(std::string_view& table, google::protobuf::MessageLite& record) {
  CodedInputStream input(reinterpret_cast<const std::uint8_t*>(table.data()), static_cast<int>(table.size()));
  std::uint32_t length = 0;
  if (!input.ReadVarint32(&length)) throw ProtocolError("a table ends where a record is due");
  table.remove_prefix(static_cast<std::size_t>(input.CurrentPosition()));
  if (length > table.size() || !record.ParseFromArray(table.data(), static_cast<int>(length))) {
    throw ProtocolError("a table has a malformed record");
  }
  table.remove_prefix(length);
}

}  // namespace

StorageSpec read_storage(const wire::StorageRecord& record) {
  if (record.kind() > static_cast<std::uint32_t>(StorageKind::cuda)) {
    throw ProtocolError("a storage is of an unknown kind");
  }
  const StorageSpec spec{{record.id_high(), record.id_low()},
                         static_cast<StorageKind>(record.kind()),
                         record.bytes(),
                         record.segment(),
                         record.offset(),
                         {record.device_high(), record.device_low()},
                         record.was_received()};
  constexpr std::uint64_t largest = std::numeric_limits<std::int64_t>::max();
  if (spec.bytes > largest || spec.offset > largest - spec.bytes) {
    throw ProtocolError("a storage's size overflows");
  }
  if ((spec.kind == StorageKind::cuda) == (spec.device == host)) {
    throw ProtocolError("a storage's kind does not fit its device");
  }
  // A borrowed storage lies wherever its lender's allocator put it.
  if (spec.kind != StorageKind::cuda && spec.offset % storage_alignment != 0) {
    throw ProtocolError("a storage is misaligned");
  }
  if ((spec.segment == no_segment) != (spec.real_bytes() == 0)) {
    throw ProtocolError("a storage has bytes and no segment, or a segment and no bytes");
  }
  return spec;
}

void write_pages(wire::Pieces& pieces, SegmentId segment, Extent pages) {
  const Pieces touched = Pieces::covering(pages.begin, pages.bytes());
  pieces.set_segment(segment);
  pieces.set_first(touched.first);
  pieces.set_count(touched.count);
  pieces.set_skipped_at_start(pages.begin - touched.offset());
  pieces.set_skipped_at_end(touched.offset() + touched.bytes() - pages.end);
}

Extent read_pages(const wire::Pieces& pieces) {
  const Pieces touched{pieces.first(), pieces.count()};
  if (std::max(touched.first, touched.count) > max_segment_bytes / piece_bytes)
    throw ProtocolError("pieces lie outside their segment");
  if (std::max(pieces.skipped_at_start(), pieces.skipped_at_end()) >= piece_bytes ||
      pieces.skipped_at_start() + pieces.skipped_at_end() > touched.bytes())
    throw ProtocolError("more of a run of pieces is skipped than it has");
  return {touched.offset() + pieces.skipped_at_start(),
          touched.offset() + touched.bytes() - pieces.skipped_at_end()};
}

void append_record(std::string& table, const google::protobuf::MessageLite& record) {
  const auto length = static_cast<std::uint32_t>(record.ByteSizeLong());
  const std::size_t start = table.size();
  table.resize(start + CodedOutputStream::VarintSize32(length) + length);
  auto* target = reinterpret_cast<std::uint8_t*>(table.data() + start);
  record.SerializeWithCachedSizesToArray(CodedOutputStream::WriteVarint32ToArray(length, target));
}

void write_storage(wire::StorageRecord& record, const StorageSpec& storage) {
  record.set_id_high(storage.id.high);
  record.set_id_low(storage.id.low);
  record.set_kind(static_cast<std::uint32_t>(storage.kind));
  record.set_bytes(storage.bytes);
  record.set_segment(storage.segment);
  record.set_offset(storage.offset);
  record.set_device_high(storage.device.high);
  record.set_device_low(storage.device.low);
  record.set_was_received(storage.was_received);
}

void append_storage(std::string& table, const StorageSpec& storage) {
  wire::StorageRecord record;
  write_storage(record, storage);
  append_record(table, record);
}

std::vector<StorageSpec> read_storages(std::string_view table) {
  std::vector<StorageSpec> storages;
  wire::StorageRecord record;
  while (!table.empty()) {
    if (storages.size() == max_value_items) throw ProtocolError("a value has too many storages");
    take_record(table, record);
    storages.push_back(read_storage(record));
  }
  return storages;
}

TreeReader::TreeReader(std::string_view nodes, std::span<const StorageSpec> storages)
    : rest_(nodes), storages_(storages) {}

const wire::Node& TreeReader::next() {
  if (++count_ > max_value_items) throw ProtocolError("a value has too many nodes");
  if (open_.size() > max_value_depth) throw ProtocolError("a value is nested too deeply");
  take_record(rest_, node_);
  take_place_in_parent();
  if (const std::size_t children = check_node(); children > 0) {
    if (children > std::min(rest_.size(), max_value_items))
      throw ProtocolError("a container lacks its items");
    open_.push_back({children, node_.kind() == wire::Node::DICT || node_.kind() == wire::Node::COMPOSITE});
  }
  while (!open_.empty() && open_.back().missing == 0) open_.pop_back();
  if (open_.empty() && !rest_.empty()) throw ProtocolError("a value has nodes after its end");
  return node_;
}

void TreeReader::take_place_in_parent() {
  if (open_.empty()) return;
  Container& parent = open_.back();
  const bool is_key = parent.is_dict && parent.missing % 2 == 0;
  if (is_key && node_.kind() != wire::Node::TEXT && node_.kind() != wire::Node::INTEGER) {
    throw ProtocolError("a dict's key is neither text nor an integer");
  }
  --parent.missing;
}

std::size_t TreeReader::check_node() const {
  switch (node_.kind()) {
    case wire::Node::NONE:
    case wire::Node::BOOLEAN:
    case wire::Node::INTEGER:
    case wire::Node::REAL:
    case wire::Node::BYTES:
      return 0;
    case wire::Node::TEXT:
    case wire::Node::COMPOSITE:
      if (!base::is_utf8(node_.data())) throw ProtocolError("a value has text that is not UTF-8");
      return node_.kind() == wire::Node::COMPOSITE ? std::size_t{2} * node_.count() : 0;
    case wire::Node::LIST:
    case wire::Node::TUPLE:
      return node_.count();
    case wire::Node::DICT:
      return std::size_t{2} * node_.count();
    case wire::Node::STORAGE:
      std::ignore = storage_of_node();
      return 0;
    case wire::Node::TENSOR:
      check_tensor();
      return 0;
    default:
      throw ProtocolError("a node is of an unknown kind");
  }
}

const StorageSpec& TreeReader::storage_of_node() const {
  if (node_.storage() >= storages_.size())
    throw ProtocolError("a node names a storage that its bundle lacks");
  return storages_[node_.storage()];
}

void TreeReader::check_tensor() const {
  if (node_.dtype() > std::numeric_limits<std::uint8_t>::max()) throw ProtocolError("a dtype is unknown");
  if (node_.flags() >= 2 * wire::Node::Flag_MAX) throw ProtocolError("a tensor has an unknown flag");
  const bool is_possible = node_.stands_for_kind() <= static_cast<std::uint32_t>(StorageKind::cuda) &&
                           node_.stands_for_index() <= std::numeric_limits<int>::max() &&
                           (node_.stands_for_type().empty() || is_other_device_type(node_.stands_for_type()));
  if (node_.has_stands_for_kind() && (!is_possible || storage_of_node().kind != StorageKind::meta)) {
    throw ProtocolError("a tensor stands for an unknown device, or is not meta");
  }
  try {
    check_view(static_cast<DType>(node_.dtype()), span_of(node_.shape()), span_of(node_.strides()),
               node_.offset(), storage_of_node().bytes);
  } catch (const Error& bad_view) {
    throw ProtocolError(bad_view.what());
  }
}

void check_tree(std::string_view nodes, std::span<const StorageSpec> storages) {
  for (TreeReader reader(nodes, storages); !reader.done();) reader.next();
}

}  // namespace tensorbus::proto
