#include <tensorbus/bus.h>

#include "client/src/api/bus_state.h"
#include "client/src/memory/new_segment.h"
#include "proto/bundle.h"

namespace tensorbus {
namespace {

using detail::Connection;
using detail::Lock;
using detail::SharedStorage;

// Something must be lent from it before the lock is released.
proto::SegmentId segment_for(Connection& connection, Lock& lock, const cuda::Block& block) {
  if (const auto known = connection.lender(lock).segment_of(block.serial)) return *known;
  wire::Request request;
  wire::AddDeviceSegment& wanted = *request.mutable_add_device_segment();
  proto::write_id(*wanted.mutable_device(), block.gpu->uuid());
  wanted.set_device_bytes(block.gpu->total_bytes());
  wanted.set_bytes(block.bytes);
  {
    const detail::Unlocked unlocked(lock);
    wanted.set_ipc_handle(cuda::export_block(block));
  }
  detail::NewSegment segment(connection, lock);
  segment.add(request);
  if (const auto of_another_thread = connection.lender(lock).segment_of(block.serial))
    return *of_another_thread;
  // No process can open its own handle, so what comes back here is the memory itself.
  segment.keep(std::make_shared<cuda::Segment>(
      cuda::Segment::Facts{.device = block.gpu->uuid(), .bytes = block.bytes, .borrowed = true},
      cuda::Mapped(block.base, [](std::byte* /*the lender's*/) {})));
  return segment.id();
}

SharedStorage lend(Connection& connection, std::byte* data, std::uint64_t bytes,
                   const std::shared_ptr<const void>& owner) {
  const cuda::Block block = cuda::block_around(data);
  const auto offset = static_cast<std::uint64_t>(data - block.base);
  if (bytes > block.bytes - offset) {
    throw base::invalid("cannot borrow {} bytes: the allocation ends after {}", bytes, block.bytes - offset);
  }
  Lock lock = connection.lock_for_cuda();
  const proto::SegmentId segment =
      detail::despite_crashes([&] { return segment_for(connection, lock, block); });
  detail::Ledger& ledger = connection.ledger(lock);
  if (const auto earlier = connection.lender(lock).loan_of(block.serial, offset, bytes)) {
    if (SharedStorage alive = ledger.find(*earlier)) return alive;
  }
  connection.throw_if_lost();
  const proto::StorageSpec spec{ledger.mint_id(), StorageKind::cuda, bytes, segment,
                                offset,           block.gpu->uuid()};
  connection.lender(lock).add({block.serial, spec, owner, connection.shared_from_this()});
  return ledger.obtain(spec, connection);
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
  SharedStorage storage =
      lend(*state_->connection, static_cast<std::byte*>(data), layout.extent().end, owner);
  // The caller has the address already, and may have queued work on it.
  storage->address();
  return detail::Access::tensor(std::move(storage), std::move(layout));
}

}  // namespace tensorbus
