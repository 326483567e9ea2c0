#include "client/src/session/incoming_values.h"

#include <algorithm>

#include "client/src/codec/unpack.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

void IncomingValues::fetch(Lock& lock, const std::function<wire::Reply()>& call, Gpus gpus) {
  // A queue's receiver must hear of a crash.
  const auto ask = [&] {
    if (source_ != nullptr && source_->must_report_crash) throw Crash();
    return source_ != nullptr ? call() : despite_crashes(call);
  };
  for (reply_ = ask(); reply_.unseen_devices_size() > 0; reply_ = ask()) see_devices(lock);
  adopt(lock);
  // No value has a GPU's storage, and no memory is pinned, until this process has started CUDA.
  if (gpus == Gpus::open && cuda::is_started()) prepare(lock);
}

void IncomingValues::see_devices(Lock& lock) {
  for (const wire::Id& device : reply_.unseen_devices()) {
    {
      const Unlocked unlocked(lock);
      const cuda::Gpu::Current has_room_for_a_context(cuda::Gpu::with(proto::read_id(device)));
    }
    wire::Request request;
    *request.mutable_see() = device;
    connection_.notify(request);
  }
}

// All or none. The lock must not have been released since the call returned.
void IncomingValues::adopt(const Lock& lock) {
  Ledger& ledger = connection_.ledger(lock);
  tables_.reserve(static_cast<std::size_t>(reply_.bundles_size()));
  try {
    for (const wire::Bundle& bundle : reply_.bundles()) {
      tables_.push_back({proto::read_storages(bundle.storages())});
      for (const proto::StorageSpec& spec : tables_.back().specs) ledger.check_reachable(spec);
    }
  } catch (const Error&) {
    connection_.decline(reply_, source_);
    throw;
  } catch (const proto::ProtocolError& violation) {
    connection_.lose(violation);
    connection_.throw_if_lost();
  }
  for (Table& table : tables_) {
    table.storages.reserve(table.specs.size());
    for (const proto::StorageSpec& spec : table.specs) {
      ++table.storages.emplace_back(ledger.obtain(spec, connection_))->holds;
    }
  }
  usable_ = tables_.size();
}

// A value that fails is reported by a call of its own. If its owner has gone it is consumed, or else it would
// block its queue for ever.
void IncomingValues::prepare(Lock& lock) try {
  const Unlocked unlocked(lock);
  for (usable_ = 0; usable_ < tables_.size(); ++usable_) {
    for (const SharedStorage& storage : tables_[usable_].storages) storage->prepare();
  }
} catch (const Error&) {
  if (usable_ > 0) return give_back(usable_, tables_.size());
  // The driver may have learnt of the owner's death before the broker.
  connection_.sync(lock);
  const auto gone = std::ranges::find_if(tables_[0].storages, [](const SharedStorage& storage) {
    return storage->device_segment && storage->device_segment->is_owner_gone();
  });
  const bool is_lost = gone != tables_[0].storages.end();
  give_back(is_lost ? 1 : 0, tables_.size());
  if (is_lost) (*gone)->check_usable();
  throw;
}

void IncomingValues::give_back(std::size_t first, std::size_t end) {
  if (source_ == nullptr || first == end) return;
  wire::Request request;
  request.mutable_give_back()->set_handle(source_->id);
  request.mutable_give_back()->mutable_bundles()->Add(reply_.bundles().begin() + static_cast<int>(first),
                                                      reply_.bundles().begin() + static_cast<int>(end));
  connection_.notify(request);
}

// As in prepare(), a value that fails is reported by a call of its own, which consumes it.
void IncomingValues::unpack_into(Lock& lock, std::vector<Value>& values) try {
  const Unlocked unlocked(lock);
  values.reserve(usable_);
  for (const Table& table : std::span(tables_).first(usable_)) {
    values.push_back(unpack(reply_.bundles(static_cast<int>(values.size())), table.specs, table.storages));
  }
} catch (const Error&) {
  give_back(std::max<std::size_t>(values.size(), 1), usable_);
  if (values.empty()) throw;
}

}  // namespace tensorbus::detail
