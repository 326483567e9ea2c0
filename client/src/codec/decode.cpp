#include "client/src/codec/decode.h"

#include <bit>
#include <unordered_map>

#include "base/errors.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {
namespace {

using wire::Node;

std::optional<Device> stands_for(const Node& node) {
  if (!node.has_stands_for_kind()) return std::nullopt;
  if (!node.stands_for_type().empty())
    return Device::other(node.stands_for_type(), static_cast<int>(node.stands_for_index()) - 1);
  const auto kind = static_cast<StorageKind>(node.stands_for_kind());
  if (kind == StorageKind::cuda) return Device::cuda(static_cast<int>(node.stands_for_index()));
  return kind == StorageKind::cpu ? Device::cpu() : Device::meta();
}

class TreeBuilder {
 public:
  TreeBuilder(std::string_view nodes, std::span<const proto::StorageSpec> specs,
              std::span<const SharedStorage> storages)
      : reader_(nodes, specs), storages_(storages) {}

  Value build() {
    const Node& node = reader_.next();
    switch (node.kind()) {
      case Node::BOOLEAN:
        return node.integer() != 0;
      case Node::INTEGER:
        return node.integer();
      case Node::REAL:
        return std::bit_cast<double>(node.real());
      case Node::TEXT:
        return node.data();
      case Node::BYTES: {
        const auto bytes = std::as_bytes(std::span(node.data()));
        return Bytes(bytes.begin(), bytes.end());
      }
      case Node::LIST:
        return build_list(node.count());
      case Node::TUPLE:
        return Tuple{build_list(node.count())};
      case Node::DICT:
        return build_dict(node.count());
      case Node::COMPOSITE: {
        std::string tag = node.data();
        return Composite{std::move(tag), build_dict(node.count())};
      }
      case Node::STORAGE:
        return Access::storage(storages_[node.storage()]->original());
      case Node::TENSOR:
        if (node.label() == 0) return build_tensor(node);
        return labelled_.try_emplace(node.label(), build_tensor(node)).first->second;
      default:
        return {};
    }
  }

 private:
  List build_list(std::uint32_t count) {
    List items;
    items.reserve(count);
    while (items.size() < count) items.push_back(build());
    return items;
  }

  Dict build_dict(std::uint32_t count) {
    Dict items;
    for (; count > 0; --count) {
      const Node& node = reader_.next();
      Key key = node.kind() == Node::TEXT ? Key(node.data()) : Key(node.integer());
      items.set(std::move(key), build());
    }
    return items;
  }

  [[nodiscard]] Tensor build_tensor(const Node& node) const {
    const auto has = [&](std::uint32_t flag) { return (node.flags() & flag) != 0; };
    const bool is_known = node.framework() <= static_cast<std::uint32_t>(Framework::torch);
    SharedStorage storage = storages_[node.storage()]->original();
    auto layout = proto::Layout::make(
        static_cast<DType>(node.dtype()), Dims(node.shape().begin(), node.shape().end()),
        Dims(node.strides().begin(), node.strides().end()), node.offset(), storage->size_bytes());
    return Access::tensor(
        std::move(storage), std::move(layout),
        {has(Node::CONJUGATE), has(Node::NEGATIVE), has(Node::REQUIRES_GRAD), has(Node::PARAMETER),
         is_known ? static_cast<Framework>(node.framework()) : Framework::none, node.private_pages()},
        stands_for(node));
  }

  proto::TreeReader reader_;
  std::span<const SharedStorage> storages_;
  std::unordered_map<std::uint32_t, Tensor> labelled_;
};

}  // namespace

Value decode(std::string_view nodes, std::span<const proto::StorageSpec> specs,
             std::span<const SharedStorage> storages) try {
  return TreeBuilder(nodes, specs, storages).build();
} catch (const proto::ProtocolError& fault) {
  throw base::error(ErrorCode::unavailable, "cannot read a value, which may be from a newer release: {}",
                    fault.what());
}

}  // namespace tensorbus::detail
