#include <tensorbus/storage.h>

#include "client/src/cuda/finisher.h"
#include "client/src/cuda/pins.h"
#include "client/src/meta/storages.h"
#include "client/src/session/connection.h"

namespace tensorbus {
namespace detail {

StorageState::~StorageState() {
  if (was_in_a_memo) leave_memos(*this);
  if (!connection || left_behind) return;
  const Lock lock = connection->lock();
  connection->ledger(lock).erase(*this);
  if (!is_used_by_device || !cuda::is_started()) {
    if (connection->era() == era) connection->give_up(spec, holds);
    return;
  }
  cuda::after_device_work([bus = connection, dropped = spec, count = holds, counted_in = era, kept = memory,
                           use = std::move(device_use)]() mutable {
    // A lender may free its block as soon as the hold has gone.
    use.reset();
    const Lock held = bus->lock();
    if (bus->era() == counted_in) bus->give_up(dropped, count);
  });
}

void StorageState::check_usable() const {
  if (left_behind) {
    throw base::error(ErrorCode::unavailable,
                      "a cuda tensor cannot be used in a forked child. Start the process with spawn or "
                      "forkserver, and send it the tensor.");
  }
  if (device_segment) device_segment->throw_if_owner_gone();
}

std::byte* StorageState::address() {
  check_usable();
  if (!device_segment) return data;
  std::byte* const start = device_segment->open(device_use);
  is_used_by_device = true;
  return start + spec.offset;
}

void StorageState::prepare() {
  if (device_segment) {
    address();
  } else if (data != nullptr && cuda::settle_pins({data, spec.bytes})) {
    is_used_by_device = true;
  }
}

void StorageState::grow(std::uint64_t least_bytes) {
  std::uint64_t seen = bytes;
  while (seen < least_bytes && !bytes.compare_exchange_weak(seen, least_bytes)) {
  }
}

proto::StorageSpec StorageState::spec_now() const {
  proto::StorageSpec now = spec;
  if (connection->has_feature(proto::feature_meta)) now.bytes = bytes;
  return now;
}

}  // namespace detail

std::optional<std::string> Storage::id() const {
  const detail::StorageState* known = detail::as_first_sent(*state_);
  if (known == nullptr) return std::nullopt;
  return fmt::format("{:016x}{:016x}", known->spec.id.high, known->spec.id.low);
}

StorageKind Storage::kind() const { return state_->spec.kind; }
std::uint64_t Storage::size_bytes() const { return state_->bytes; }
bool Storage::readonly() const { return state_->readonly; }
bool Storage::borrowed() const { return state_->device_segment && state_->device_segment->facts().borrowed; }

Device Storage::device() const {
  if (kind() == StorageKind::cuda) return Device::cuda(cuda::Gpu::with(state_->spec.device).index());
  return kind() == StorageKind::meta ? Device::meta() : Device::cpu();
}

std::optional<std::string> Storage::device_uuid() const {
  if (kind() != StorageKind::cuda) return std::nullopt;
  return proto::describe_device(state_->spec.device);
}

bool Storage::is_valid() const {
  if (state_->left_behind) return false;
  if (!borrowed()) return true;
  if (state_->device_segment->is_owner_gone()) return false;
  detail::Lock lock = state_->connection->lock_for_call();
  state_->connection->sync(lock);
  return !state_->device_segment->is_owner_gone();
}

bool Storage::pin(Device device) const {
  if (device.kind() != StorageKind::cuda) throw base::invalid("memory is page-locked for a cuda device");
  const cuda::Bytes bytes{state_->data, size_bytes()};
  if (kind() != StorageKind::cpu || !state_->connection || readonly() || !cuda::can_pin(bytes)) return false;
  cuda::Gpu& gpu = cuda::Gpu::at(device.index());
  if (state_->is_used_by_device) return true;
  {
    wire::Request request;
    request.set_watch_punches(state_->spec.segment);
    const detail::Lock lock = state_->connection->lock_for_cuda();
    state_->connection->notify(request);
  }
  cuda::pin(gpu, bytes);
  state_->is_used_by_device = true;
  return true;
}

}  // namespace tensorbus
