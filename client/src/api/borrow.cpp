#include <tensorbus/bus.h>

#include "client/src/api/bus_state.h"
#include "client/src/memory/new_segment.h"

namespace tensorbus {
namespace {

using detail::connection_lock;
using detail::Memory;
using detail::SharedStorage;

// The segment is given up with its last loan, so something must be lent from it before the lock is released.
proto::SegmentId segment_for(Memory& memory, const cuda::Block& block) REQUIRES(connection_lock) {
  if (const auto known = memory.lender.segment_of(block.serial)) return *known;
  wire::Request request;
  wire::AddDeviceSegment& wanted = *request.mutable_add_device_segment();
  proto::write_id(*wanted.mutable_device(), block.gpu->uuid());
  wanted.set_device_bytes(block.gpu->total_bytes());
  wanted.set_bytes(block.bytes);
  {
    const detail::Unlocked unlocked(memory.link.mutex());
    wanted.set_ipc_handle(cuda::export_block(block));
  }
  detail::NewSegment segment(memory);
  segment.add(request);
  if (const auto of_another_thread = memory.lender.segment_of(block.serial)) return *of_another_thread;
  // No process can open its own handle, so what comes back here is the memory itself.
  segment.keep(std::make_shared<cuda::Segment>(
      cuda::Segment::Facts{.device = block.gpu->uuid(), .bytes = block.bytes, .borrowed = true},
      cuda::Mapped(block.base, [](std::byte* /*the lender's*/) {})));
  return segment.id();
}

SharedStorage lend(Memory& memory, std::byte* data, std::uint64_t bytes,
                   const std::shared_ptr<const void>& owner) {
  const cuda::Block block = cuda::block_around(data);
  const auto offset = static_cast<std::uint64_t>(data - block.base);
  if (bytes > block.bytes - offset) {
    throw base::invalid("cannot borrow {} bytes: the allocation ends after {}", bytes, block.bytes - offset);
  }
  const detail::CallLock lock(memory.link);
  const proto::SegmentId segment = segment_for(memory, block);
  if (const auto earlier = memory.lender.loan_of(block.serial, offset, bytes)) {
    if (const auto alive = memory.storages.find(*earlier))
      return std::static_pointer_cast<detail::StorageState>(alive);
  }
  memory.link.throw_if_lost();
  const proto::StorageSpec spec{memory.storages.mint_id(), StorageKind::cuda, bytes, segment, offset,
                                block.gpu->uuid()};
  memory.lender.add({block.serial, spec, owner, memory.home.shared_from_this()});
  return memory.obtain(spec);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): as in wrap().
Tensor Bus::borrow(void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner) {
  proto::Layout layout = proto::Layout::dense(dtype, std::move(shape));
  if (layout.numel() == 0) throw base::invalid("a tensor with no elements has no memory to borrow");
  if (cuda::api::to_pointer(data) % item_size(dtype) != 0) {
    throw base::invalid("cannot borrow {} elements at the misaligned address {}", to_string(dtype), data);
  }
  state_->check_open();
  SharedStorage storage = lend(state_->memory, static_cast<std::byte*>(data), layout.extent().end, owner);
  // The caller has the address already, and may have queued work on it.
  storage->address();
  return detail::Access::tensor(std::move(storage), std::move(layout));
}

}  // namespace tensorbus
