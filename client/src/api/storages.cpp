// The calls of a Storage or a Tensor that need its bus.
#include "client/src/api/bus_state.h"
#include "client/src/cuda/pins.h"
#include "client/src/memory/allocation.h"

namespace tensorbus {
namespace {

// The library has no kernels, so the elements go through the host.
detail::SharedStorage contiguous_on_gpu(const Tensor& tensor, detail::Memory* memory) {
  if (memory == nullptr) throw base::invalid("cannot rearrange a private cuda tensor. Share it first.");
  std::vector<std::byte> elements(tensor.size_bytes());
  tensor.copy_to(elements.data());
  const detail::Source source{elements};
  cuda::Gpu& gpu = cuda::Gpu::at(tensor.device().index());
  return detail::copy_to_bus(*memory, &gpu, {&source, 1}, false, [](std::uint64_t /*bytes*/) {}).front();
}

}  // namespace

Tensor Tensor::contiguous() const {
  if (is_contiguous()) return *this;
  detail::Memory* const memory = detail::memory_of(*detail::Access::state(storage()));
  detail::SharedStorage copy;
  if (storage().kind() == StorageKind::cuda) {
    copy = contiguous_on_gpu(*this, memory);
  } else if (storage().kind() == StorageKind::meta) {
    copy = detail::allocate_meta(memory, size_bytes());
  } else {
    copy = memory != nullptr ? detail::allocate(*memory, nullptr, size_bytes())
                             : detail::allocate_private(size_bytes());
    copy_to(copy->data);
  }
  return detail::Access::tensor(std::move(copy), proto::Layout::dense(dtype(), shape()), flags(),
                                stands_for());
}

bool Storage::is_valid() const {
  if (const cuda::StoragePart* part = state_->cuda_part.find(); part != nullptr && part->is_left_behind)
    return false;
  if (!borrowed()) return true;
  if (state_->gpu_segment()->is_owner_gone()) return false;
  detail::Link& link = detail::Connection::of(*state_).link();
  const detail::CallLock lock(link);
  link.sync();
  return !state_->gpu_segment()->is_owner_gone();
}

bool Storage::pin(Device device) const {
  if (device.kind() != StorageKind::cuda) throw base::invalid("memory is page-locked for a cuda device");
  const cuda::Bytes bytes{state_->data, size_bytes()};
  if (kind() != StorageKind::cpu || !state_->home || readonly() || !cuda::can_pin(bytes)) return false;
  cuda::Gpu& gpu = cuda::Gpu::at(device.index());
  if (state_->is_used_by_device()) return true;
  {
    wire::Request request;
    request.set_watch_punches(state_->spec.segment);
    detail::Memory& memory = detail::Connection::of(*state_).memory();
    const detail::CallLock lock(memory.link);
    memory.segments.note_pinned(state_->spec.segment);
    memory.link.notify(request);
  }
  cuda::pin(gpu, bytes);
  state_->cuda_part.get().is_used_by_device = true;
  return true;
}

}  // namespace tensorbus
