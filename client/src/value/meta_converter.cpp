#include <tensorbus/meta.h>

#include "client/src/meta/twins.h"
#include "client/src/value/rebuild.h"
#include "client/src/value/storage_state.h"

namespace tensorbus {

MetaConverter::MetaConverter() : twins_(std::make_unique<detail::TwinTable>()) {}

MetaConverter::~MetaConverter() = default;

Storage MetaConverter::convert(const Storage& storage) {
  if (storage.kind() == StorageKind::meta) return storage;
  const detail::SharedStorage candidate = detail::private_meta(storage.size_bytes());
  return detail::Access::storage(twins_->twin_of(detail::Access::state(storage)->meta_part.get(), candidate,
                                                 candidate->meta_part.get()));
}

Tensor MetaConverter::convert(const Tensor& tensor, bool keep_device) {
  return convert(Value(tensor), keep_device).tensor();
}

Value MetaConverter::convert(const Value& value, bool keep_device) {
  return detail::with_storages(
      value, [this](const Storage& storage) { return convert(storage); }, keep_device);
}

std::size_t MetaConverter::size() const { return twins_->size(); }

}  // namespace tensorbus
