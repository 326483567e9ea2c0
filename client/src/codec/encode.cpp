#include "client/src/codec/encode.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "base/text.h"
#include "proto/bundle.h"

namespace tensorbus::detail {
namespace {

using wire::Node;

class TreeWriter {
 public:
  TreeWriter(const Survey& surveyed, std::span<const SharedStorage> storages, std::string& nodes)
      : survey_(surveyed), storages_(storages), nodes_(nodes) {}

  void write(const Value& value) {
    switch (value.kind()) {
      case Value::Kind::none:
        return emit(Node::NONE);
      case Value::Kind::boolean:
        node_.set_integer(value.boolean() ? 1 : 0);
        return emit(Node::BOOLEAN);
      case Value::Kind::integer:
        return write_leaf(value.integer());
      case Value::Kind::real:
        node_.set_real(std::bit_cast<std::uint64_t>(value.real()));
        return emit(Node::REAL);
      case Value::Kind::string:
        return write_leaf(value.string());
      case Value::Kind::bytes:
        node_.set_data(
            std::string(reinterpret_cast<const char*>(value.bytes().data()), value.bytes().size()));
        return emit(Node::BYTES);
      case Value::Kind::tensor:
        return write_tensor(value.tensor());
      case Value::Kind::storage:
        node_.set_storage(index_of(value.storage()));
        return emit(Node::STORAGE);
      case Value::Kind::list:
        return write_items(Node::LIST, value.list());
      case Value::Kind::tuple:
        return write_items(Node::TUPLE, value.tuple().items);
      case Value::Kind::dict:
        return write_items(Node::DICT, value.dict());
      case Value::Kind::composite:
        node_.set_data(value.composite().tag);
        return write_items(Node::COMPOSITE, value.composite().fields);
    }
  }

 private:
  void emit(Node::Kind kind) {
    node_.set_kind(kind);
    proto::append_record(nodes_, node_);
    node_.Clear();
    check_encoded_size(nodes_.size());
  }

  void write_leaf(std::int64_t number) {
    node_.set_integer(number);
    emit(Node::INTEGER);
  }

  void write_leaf(const std::string& text) {
    node_.set_data(text);
    emit(Node::TEXT);
  }

  void write_items(Node::Kind kind, const List& items) {
    node_.set_count(static_cast<std::uint32_t>(items.size()));
    emit(kind);
    for (const Value& item : items) write(item);
  }

  void write_items(Node::Kind kind, const Dict& items) {
    node_.set_count(static_cast<std::uint32_t>(items.size()));
    emit(kind);
    for (const auto& [key, item] : items) {
      std::visit([this](const auto& leaf) { write_leaf(leaf); }, key.value);
      write(item);
    }
  }

  void write_tensor(const Tensor& tensor) {
    const std::uint32_t index = index_of(tensor.storage());
    const StorageUse& use = survey_.uses[index];
    const bool is_copy = storages_[index].get() != use.storage && use.storage->spec.kind != StorageKind::meta;
    const auto shift = static_cast<std::int64_t>(is_copy ? use.extent.begin / item_size(tensor.dtype()) : 0);
    const TensorFlags flags = tensor.flags();
    node_.set_storage(index);
    node_.set_dtype(static_cast<std::uint32_t>(tensor.dtype()));
    node_.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
    node_.mutable_strides()->Add(tensor.strides().begin(), tensor.strides().end());
    // Only a view with no elements can start before the bytes that were copied.
    node_.set_offset(std::max<std::int64_t>(tensor.offset() - shift, 0));
    const auto bit = [](bool is_set, std::uint32_t flag) { return is_set ? flag : 0; };
    node_.set_flags(bit(flags.conjugate, Node::CONJUGATE) | bit(flags.negative, Node::NEGATIVE) |
                    bit(flags.requires_grad, Node::REQUIRES_GRAD) | bit(flags.parameter, Node::PARAMETER));
    node_.set_framework(static_cast<std::uint32_t>(flags.framework));
    node_.set_private_pages(flags.private_pages);
    if (const std::optional<Device> device = tensor.stands_for()) {
      node_.set_stands_for_kind(static_cast<std::uint32_t>(device->kind()));
      node_.set_stands_for_index(static_cast<std::uint32_t>(device->index() + (device->is_other() ? 1 : 0)));
      if (device->is_other()) node_.set_stands_for_type(device->type());
    }
    if (const auto label = survey_.labels.find(tensor.identity()); label != survey_.labels.end()) {
      node_.set_label(label->second);
    }
    emit(Node::TENSOR);
  }

  [[nodiscard]] std::uint32_t index_of(const Storage& storage) const {
    return survey_.index_of(Access::state(storage).get());
  }

  const Survey& survey_;
  std::span<const SharedStorage> storages_;
  std::string& nodes_;
  Node node_;
};

}  // namespace

void encode(const Value& value, const Survey& surveyed, std::span<const SharedStorage> storages,
            std::string& table, std::string& nodes) {
  for (const SharedStorage& storage : storages) proto::append_storage(table, storage->spec_now());
  TreeWriter(surveyed, storages, nodes).write(value);
}

void check_encoded_size(std::size_t bytes) {
  if (bytes <= max_value_bytes) return;
  throw base::invalid("cannot send value: without its tensors' bytes it takes more than the limit of {}",
                      base::describe_bytes(max_value_bytes));
}

}  // namespace tensorbus::detail
