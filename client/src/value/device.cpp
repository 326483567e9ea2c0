#include <algorithm>
#include <limits>

#include <tensorbus/device.h>

#include "proto/names.h"

namespace tensorbus {

Device Device::other(std::string_view type, int index) {
  if (!proto::is_other_device_type(type))
    throw base::invalid("{} is no other type of device", base::quote(type));
  if (index < no_index || index == std::numeric_limits<int>::max())
    throw base::invalid("there is no {}:{}", type, index);
  Device device(StorageKind::meta, index);
  std::ranges::copy(type, device.other_type_.begin());
  return device;
}

std::string Device::type() const {
  if (is_other()) return {other_type_.begin(), std::ranges::find(other_type_, 0)};
  if (kind_ == StorageKind::cuda) return "cuda";
  return kind_ == StorageKind::cpu ? "cpu" : "meta";
}

std::string Device::name() const {
  const bool has_index = is_other() ? index_ != no_index : kind_ == StorageKind::cuda;
  return has_index ? fmt::format("{}:{}", type(), index_) : type();
}

}  // namespace tensorbus
