#include <tensorbus/storage.h>

#include <algorithm>

#include "base/errors.h"
#include "client/src/cuda/finisher.h"
#include "client/src/cuda/pins.h"
#include "client/src/value/storage_state.h"
#include "proto/limits.h"

namespace tensorbus {
namespace detail {

StorageState::~StorageState() {
  cuda::StoragePart* const part = cuda_part.find();
  if (!home || (part != nullptr && part->is_left_behind)) return;
  std::uint64_t shared_bytes = was_shared && !was_passed_on ? spec.real_bytes() : 0;
  // A loan keeps its lender's whole block, however small it is itself.
  if (gpu_segment() != nullptr && gpu_segment()->facts().borrowed) shared_bytes = StorageHome::urgent_bytes;
  if (part == nullptr || !part->is_used_by_device || !cuda::is_started()) {
    home->note_dropped(spec.id, shared_bytes);
    return;
  }
  cuda::after_device_work(
      [its_home = home, id = spec.id, shared_bytes, kept = memory, use = std::move(part->use)]() mutable {
        // A borrowed block must be closed here first, since its lender may free it as soon as the hold has
        // gone.
        use.reset();
        its_home->note_dropped(id, shared_bytes);
      });
}

std::byte* StorageState::address() {
  check_usable();
  if (gpu_segment() == nullptr) return data;
  cuda::StoragePart& part = cuda_part.get();
  std::byte* const start = part.segment->open(part.use);
  part.is_used_by_device = true;
  return start + spec.offset;
}

void StorageState::prepare() {
  if (gpu_segment() != nullptr) {
    address();
  } else if (data != nullptr && cuda::settle_pins({data, spec.bytes})) {
    cuda_part.get().is_used_by_device = true;
  }
}

void StorageState::check_usable() const {
  const cuda::StoragePart* const part = cuda_part.find();
  if (part == nullptr) return;
  if (part->is_left_behind) {
    throw base::error(ErrorCode::unavailable,
                      "a cuda tensor cannot be used in a forked child. Start the process with spawn or "
                      "forkserver, and send it the tensor.");
  }
  if (part->segment) part->segment->throw_if_owner_gone();
}

cuda::Segment* StorageState::gpu_segment() const {
  const cuda::StoragePart* const part = cuda_part.find();
  return part != nullptr ? part->segment.get() : nullptr;
}

bool StorageState::is_used_by_device() const {
  const cuda::StoragePart* const part = cuda_part.find();
  return part != nullptr && part->is_used_by_device;
}

std::uint64_t StorageState::size_bytes() const {
  const meta::StoragePart* const part = meta_part.find();
  return std::max<std::uint64_t>(spec.bytes, part != nullptr ? part->grown_bytes.load() : 0);
}

void StorageState::grow(std::uint64_t least_bytes) {
  if (least_bytes <= spec.bytes) return;
  std::atomic<std::uint64_t>& bytes = meta_part.get().grown_bytes;
  for (std::uint64_t seen = bytes; seen < least_bytes && !bytes.compare_exchange_weak(seen, least_bytes);) {
  }
}

proto::StorageSpec StorageState::spec_now() const {
  proto::StorageSpec now = spec;
  now.bytes = size_bytes();
  return now;
}

const StorageState* StorageState::as_first_sent() const {
  if (home) return this;
  const meta::StoragePart* const part = meta_part.find();
  return part != nullptr ? part->first_proxy() : nullptr;
}

SharedStorage StorageState::original() {
  const meta::StoragePart* const part = meta_part.find();
  SharedStorage found = part != nullptr ? part->original.lock() : nullptr;
  if (!found) return shared_from_this();
  found->grow(size_bytes());
  return found;
}

SharedStorage private_meta(std::uint64_t bytes) {
  return std::make_shared<StorageState>(proto::StorageSpec{{}, StorageKind::meta, bytes}, nullptr, false,
                                        nullptr);
}

SharedStorage allocate_private(std::uint64_t bytes) {
  constexpr std::align_val_t alignment{proto::storage_alignment};
  auto* const data = static_cast<std::byte*>(operator new(bytes, alignment, std::nothrow));
  if (data == nullptr) throw base::system_failure(fmt::format("allocate {} bytes", bytes), ENOMEM);
  const std::shared_ptr<std::byte> memory(data, [](std::byte* first) { operator delete(first, alignment); });
  return std::make_shared<StorageState>(proto::StorageSpec{{}, StorageKind::cpu, bytes}, data, false, memory);
}

}  // namespace detail

std::optional<std::string> Storage::id() const {
  const detail::StorageState* known = state_->as_first_sent();
  if (known == nullptr) return std::nullopt;
  return fmt::format("{:016x}{:016x}", known->spec.id.high, known->spec.id.low);
}

StorageKind Storage::kind() const { return state_->spec.kind; }
std::uint64_t Storage::size_bytes() const { return state_->size_bytes(); }
bool Storage::readonly() const { return state_->readonly; }
bool Storage::borrowed() const {
  return state_->gpu_segment() != nullptr && state_->gpu_segment()->facts().borrowed;
}

Device Storage::device() const {
  if (kind() == StorageKind::cuda) return Device::cuda(cuda::Gpu::with(state_->spec.device).index());
  return kind() == StorageKind::meta ? Device::meta() : Device::cpu();
}

std::optional<std::string> Storage::device_uuid() const {
  if (kind() != StorageKind::cuda) return std::nullopt;
  return proto::describe_device(state_->spec.device);
}

}  // namespace tensorbus
