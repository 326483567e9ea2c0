#include "client/src/session/incoming_values.h"

#include <algorithm>

#include "base/errors.h"
#include "client/src/codec/decode.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

void IncomingValues::fetch(const std::function<wire::Reply()>& call, Gpus gpus) {
  for (reply_ = call(); reply_.unseen_devices_size() > 0; reply_ = call()) see_devices();
  adopt();
  // No value has a GPU's storage, and no memory is pinned, until this process has started CUDA.
  if (gpus == Gpus::open && cuda::is_started()) prepare();
}

bool IncomingValues::take(const proto::LaneEntry& copy, const std::function<bool()>& take_slot) {
  // They must fit a frame, in case they are given back.
  if (taken_bytes_ >= proto::most_batch_bytes) return false;
  Table table;
  try {
    table.specs = proto::read_storages(copy.storages);
    // Any value but the first may be given back, and the broker ends a connection that sends it a bad tree.
    if (!tables_.empty()) proto::check_tree(copy.nodes, table.specs);
    for (const proto::StorageSpec& spec : table.specs) {
      if (!proto::may_take_lane(spec) || !memory_.segments.is_mapped(spec.segment) ||
          !memory_.storages.agrees_with(spec)) {
        return false;
      }
      memory_.segments.check_contains(spec);
      // Its first bytes then come from the sender's core while the value is built.
      __builtin_prefetch(memory_.segments.mapping(spec.segment)->data() + spec.offset);
    }
  } catch (const proto::ProtocolError&) {
    return false;
  }
  if (!take_slot()) return false;
  obtain_storages(table);
  taken_bytes_ += copy.storages.size() + copy.nodes.size();
  table.nodes = copy.nodes;
  table.metadata = copy.metadata;
  tables_.push_back(std::move(table));
  usable_ = tables_.size();
  return true;
}

void IncomingValues::see_devices() {
  for (const wire::Id& device : reply_.unseen_devices()) {
    {
      const Unlocked unlocked(memory_.link.mutex());
      const cuda::Gpu::Current has_room_for_a_context(cuda::Gpu::with(proto::read_id(device)));
    }
    wire::Request request;
    *request.mutable_see() = device;
    memory_.link.notify(request);
  }
}

// Under a limit on the address space, mappings that are no longer used may be in the way.
void IncomingValues::map_missing_segments() {
  const auto is_unmapped = [this](const proto::StorageSpec& spec) REQUIRES(connection_lock) {
    return memory_.segments.is_unmapped(spec.segment);
  };
  const auto lacks_some = [&](const Table& table) { return std::ranges::any_of(table.specs, is_unmapped); };
  if (std::ranges::none_of(tables_, lacks_some)) return;
  std::map<proto::SegmentId, std::optional<SegmentMemory>> kept;
  for (const Table& table : tables_) {
    for (const proto::StorageSpec& spec : table.specs)
      kept[spec.segment] = memory_.segments.keep(spec.segment);
  }
  memory_.make_addresses_free();
  for (const auto& [segment, memory] : kept) memory_.segments.map_again(segment);
}

// All or none. The lock must not have been released since the call returned, or the trimmer could have
// unmapped a segment.
void IncomingValues::adopt() {
  tables_.reserve(static_cast<std::size_t>(reply_.bundles_size()));
  try {
    for (const wire::Bundle& bundle : reply_.bundles())
      tables_.push_back({proto::read_storages(bundle.storages())});
    map_missing_segments();
    for (const Table& table : tables_) {
      for (const proto::StorageSpec& spec : table.specs) {
        if (!memory_.storages.agrees_with(spec)) {
          throw base::error(
              ErrorCode::unavailable,
              "a storage differs from the one of its id that this process has, which may be from a "
              "channel whose shared memory some process has overwritten");
        }
        memory_.segments.check_contains(spec);
      }
    }
  } catch (const Error&) {
    memory_.decline(reply_, source_);
    throw;
  } catch (const proto::ProtocolError& violation) {
    memory_.link.lose(violation);
    memory_.link.throw_if_lost();
  }
  for (int at = 0; Table & table : tables_) {
    wire::Bundle& bundle = *reply_.mutable_bundles(at++);
    table.nodes = std::move(*bundle.mutable_nodes());
    if (!bundle.metadata().empty()) table.metadata = std::move(*bundle.mutable_metadata());
    obtain_storages(table);
  }
  usable_ = tables_.size();
}

void IncomingValues::obtain_storages(Table& table) {
  table.storages.reserve(table.specs.size());
  for (proto::StorageSpec& spec : table.specs) {
    spec.was_received = true;
    table.storages.push_back(memory_.obtain(spec, 1));
  }
}

// A first value that fails goes back to its queue, for a receiver that can open it. But if its lender has
// gone, nobody can, and it is consumed so that it does not block the queue for ever.
void IncomingValues::prepare() try {
  const Unlocked unlocked(memory_.link.mutex());
  for (usable_ = 0; usable_ < tables_.size(); ++usable_) {
    for (const SharedStorage& storage : tables_[usable_].storages) storage->prepare();
  }
} catch (const Error&) {
  if (usable_ > 0) return give_back(usable_, tables_.size());
  // The driver may have learnt of the lender's death before the broker has.
  memory_.link.sync();
  const auto gone = std::ranges::find_if(tables_[0].storages, [](const SharedStorage& storage) {
    return storage->gpu_segment() != nullptr && storage->gpu_segment()->is_owner_gone();
  });
  const bool is_lost = gone != tables_[0].storages.end();
  has_spoiled_first_ = is_lost;
  give_back(is_lost ? 1 : 0, tables_.size());
  if (is_lost) (*gone)->check_usable();
  throw;
}

std::vector<Value> IncomingValues::decode() {
  std::vector<Value> values;
  values.reserve(usable_);
  try {
    const Unlocked unlocked(memory_.link.mutex());
    for (const Table& table : std::span(tables_).first(usable_))
      values.push_back(detail::decode(table.nodes, table.specs, table.storages));
  } catch (const Error&) {
    // The value at fault is consumed only if it is the first, and so the one that this call reports.
    give_back(std::max<std::size_t>(values.size(), 1), usable_);
    has_spoiled_first_ = values.empty();
    if (has_spoiled_first_) throw;
  }
  return values;
}

void IncomingValues::give_back(std::size_t first, std::size_t end) {
  if (source_ == 0 || first == end) return;
  if (reply_.attempt() != 0)
    return memory_.link.notify(settlement(source_, reply_.id(), wire::Settle::UNUSED));
  wire::Request request;
  request.mutable_give_back()->set_handle(source_);
  for (const Table& table : std::span(tables_).subspan(first, end - first)) {
    wire::Bundle& bundle = *request.mutable_give_back()->add_bundles();
    for (const proto::StorageSpec& spec : table.specs)
      proto::append_storage(*bundle.mutable_storages(), spec);
    bundle.set_nodes(table.nodes);
    bundle.set_metadata(table.metadata);
  }
  memory_.link.notify(request);
}

}  // namespace tensorbus::detail
