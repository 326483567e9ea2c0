// What a value with meta storages needs, and getting it.
#include <unordered_map>

#include <tensorbus/meta.h>

#include "client/src/api/bus_state.h"
#include "client/src/memory/allocation.h"
#include "client/src/memory/pack.h"
#include "client/src/session/incoming_values.h"
#include "client/src/value/rebuild.h"

namespace tensorbus {
namespace {

using detail::Access;
using detail::BusState;
using detail::SharedStorage;

// A value's storages, each once, with the device that its first view to name one stands for.
struct Plan {
  explicit Plan(const Value& value) {
    detail::visit_storages(value, [this](const Storage& storage, std::optional<Device> stands_for) {
      const auto [index, is_new] = indexes.try_emplace(storage, items.size());
      Item& item = is_new ? items.emplace_back(Item{storage}) : items[index->second];
      if (!stands_for || stands_for == Device::meta()) return;
      item.is_disputed = item.is_disputed || item.stands_for.value_or(*stands_for) != stands_for;
      item.stands_for = item.stands_for.value_or(*stands_for);
    });
  }

  struct Item {
    Storage storage;
    std::optional<Device> stands_for{};
    bool is_disputed = false;
  };

  std::vector<Item> items;
  std::unordered_map<Storage, std::size_t> indexes;
};

// Binds meta storages in at most two calls. The first finds what is bound already, and wins the right to
// allocate the rest, so that processes which race need the quota only once. The second binds all of that.
class Binder {
 public:
  explicit Binder(const BusState& bus) : bus_(bus) {}

  void add(const Storage& meta, Device device) {
    if (device.is_other())
      throw base::invalid("the bus has no memory on {}. Name the cpu or a GPU to materialize on.",
                          device.name());
    cuda::Gpu* const gpu = device.kind() == StorageKind::cuda ? &cuda::Gpu::at(device.index()) : nullptr;
    const proto::DeviceId uuid = gpu != nullptr ? gpu->uuid() : proto::host;
    gpus_.push_back(gpu);
    mentioned_.push_back(detail::meta_at(bus_.memory, *Access::state(meta)));
    wire::Bind& bind = *request_.mutable_bind();
    proto::append_storage(*bind.mutable_storages(), mentioned_.back()->spec_now());
    bind.add_device_high(uuid.high);
    bind.add_device_low(uuid.low);
  }

  // The real storages, in the order of add().
  std::vector<SharedStorage> bind() try {
    if (gpus_.empty()) return {};
    std::vector<SharedStorage> storages = call();
    if (std::ranges::any_of(storages, is_meta)) {
      offer(storages);
      storages = call();
    }
    give_up_claim();
    return storages;
  } catch (...) {
    give_up_claim();
    throw;
  }

 private:
  static bool is_meta(const SharedStorage& storage) { return storage->spec.kind == StorageKind::meta; }

  void offer(const std::vector<SharedStorage>& found) {
    for (std::size_t index = 0; index < found.size(); ++index) {
      const SharedStorage& storage = found[index];
      mentioned_.push_back(is_meta(storage) ? detail::allocate(bus_.memory, gpus_[index],
                                                               storage->size_bytes(), detail::Fill::zeros)
                                            : storage);
      proto::append_storage(*request_.mutable_bind()->mutable_offers(), mentioned_.back()->spec);
    }
  }

  std::vector<SharedStorage> call() {
    if (request_.ByteSizeLong() > max_value_bytes || gpus_.size() > max_value_items)
      throw base::invalid("cannot materialize {} storages at once", gpus_.size());
    detail::IncomingValues incoming(bus_.memory);
    const detail::BusLock lock(bus_);
    bus_.memory.note_sent(mentioned_);
    incoming.fetch([&]() REQUIRES(detail::connection_lock) {
      wire::Reply reply = bus_.link.call(request_);
      if (request_.bind().offers().empty()) claim_ = request_.id();
      return reply;
    });
    return incoming.storages();
  }

  void give_up_claim() const {
    const detail::Lock lock(bus_.link.mutex());
    if (claim_ != 0) bus_.link.calls().cancel(claim_);
  }

  const BusState& bus_;
  std::vector<cuda::Gpu*> gpus_;  // Null for the host.
  std::vector<SharedStorage> mentioned_;
  wire::Request request_;
  proto::RequestId claim_ = 0;  // The first call, once it has been answered.
};

}  // namespace

std::map<Device, std::uint64_t> footprint(const Value& value) {
  std::map<Device, std::uint64_t> bytes;
  for (const Plan::Item& item : Plan(value).items) {
    std::uint64_t& total = bytes[item.stands_for.value_or(item.storage.device())];
    if (__builtin_add_overflow(total, item.storage.size_bytes(), &total)) {
      throw base::invalid("the value's footprint overflows 64 bits");
    }
  }
  return bytes;
}

Value Bus::materialize(const Value& value, std::optional<Device> device) {
  if (device == Device::meta()) throw base::invalid("cannot materialize on meta, which has no memory");
  state_->check_open();
  Binder binder(*state_);
  std::unordered_map<Storage, std::size_t> indexes;
  for (const Plan::Item& item : Plan(value).items) {
    if (item.storage.kind() != StorageKind::meta) continue;
    if (item.is_disputed && !device) {
      throw base::invalid("views of one meta storage stand for different devices. Name the one to use.");
    }
    indexes.emplace(item.storage, indexes.size());
    binder.add(item.storage, device.value_or(item.stands_for.value_or(Device::cpu())));
  }
  const std::vector<SharedStorage> real = binder.bind();
  return detail::with_storages(value, [&](const Storage& storage) {
    return storage.kind() == StorageKind::meta ? Access::storage(real.at(indexes.at(storage))) : storage;
  });
}

}  // namespace tensorbus
