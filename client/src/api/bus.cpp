#include <tensorbus/bus.h>
#include <tensorbus/meta.h>

#include "client/src/api/bus_state.h"
#include "client/src/codec/decode.h"
#include "client/src/memory/allocation.h"
#include "client/src/memory/pack.h"

namespace tensorbus {
namespace {

using detail::Access;

thread_local int dry_runs = 0;

Tensor make_tensor(const detail::BusState& bus, Dims shape, DType dtype, Device device, detail::Fill fill) {
  if (dry_runs > 0 && device != Device::meta())
    return make_tensor(bus, std::move(shape), dtype, Device::meta(), fill).standing_for(device);
  proto::Layout layout = proto::Layout::dense(dtype, std::move(shape));
  bus.check_open();
  const std::uint64_t bytes = layout.extent().end;
  cuda::Gpu* const gpu = device.kind() == StorageKind::cuda ? &cuda::Gpu::at(device.index()) : nullptr;
  auto storage = device == Device::meta() ? detail::allocate_meta(&bus.memory, bytes)
                                          : detail::allocate(bus.memory, gpu, bytes, fill);
  return Access::tensor(std::move(storage), std::move(layout));
}

Value on_the_bus(const detail::BusState& bus, const Value& value, const PutOptions& options) {
  bus.check_open();
  wire::Bundle bundle;
  const auto storages = detail::pack(bus.memory, value, options, bundle);
  return detail::decode(bundle.nodes(), proto::read_storages(bundle.storages()), storages);
}

std::vector<Holder> read_holders(const google::protobuf::RepeatedPtrField<wire::Holder>& list) {
  std::vector<Holder> holders;
  for (const wire::Holder& holder : list) holders.push_back({holder.description(), holder.bytes()});
  return holders;
}

}  // namespace

DryRun::DryRun() { ++dry_runs; }
DryRun::~DryRun() { --dry_runs; }

const std::filesystem::path& Bus::socket_path() const { return state_->socket; }

std::uint64_t Bus::broker_id() const { return state_->connection->broker_id(); }

Tensor Bus::empty(Dims shape, DType dtype, Device device) {
  return make_tensor(*state_, std::move(shape), dtype, device, detail::Fill::anything);
}

Tensor Bus::zeros(Dims shape, DType dtype, Device device) {
  return make_tensor(*state_, std::move(shape), dtype, device, detail::Fill::zeros);
}

Tensor Bus::copy_from(const void* data, Dims shape, DType dtype, Device device) {
  if (dry_runs > 0) return empty(std::move(shape), dtype, device);
  state_->check_open();
  wire::Bundle unused;
  const Tensor source = wrap(data, std::move(shape), dtype);
  return Access::tensor(detail::pack(state_->memory, source, {.upload_to = device}, unused).front(),
                        Access::layout(source));
}

std::vector<Storage> Bus::make_readonly(const std::vector<std::uint64_t>& sizes,
                                        const std::function<void(const std::vector<Tensor>&)>& fill) {
  state_->check_open();
  // A storage of no bytes lies in no segment.
  std::vector<std::uint64_t> real_sizes = sizes;
  std::erase(real_sizes, 0);
  const auto fill_all = [&](const std::vector<Tensor>& real) {
    std::vector<Tensor> all;
    all.reserve(sizes.size());
    auto next = real.begin();
    for (const std::uint64_t bytes : sizes)
      all.push_back(bytes > 0 ? *next++ : wrap(static_cast<void*>(nullptr), {0}, DType::uint8));
    fill(all);
  };
  std::vector<detail::SharedStorage> real;
  if (real_sizes.empty()) {
    fill_all({});
  } else {
    real = detail::fill_sealed(state_->memory, real_sizes, fill_all);
  }
  std::vector<Storage> storages;
  storages.reserve(sizes.size());
  auto next = real.begin();
  for (const std::uint64_t bytes : sizes)
    storages.push_back(Access::storage(bytes > 0 ? *next++ : detail::allocate(state_->memory, nullptr, 0)));
  return storages;
}

Value Bus::share(const Value& value, Copy copy, Stream stream) {
  return on_the_bus(*state_, value, {.copy = copy, .stream = stream});
}

Value Bus::seal(const Value& value, Stream stream) {
  return on_the_bus(*state_, value, {.readonly = true, .stream = stream});
}

Stats Bus::stats() {
  wire::Request request;
  request.mutable_stats();
  const wire::Stats stats = state_->call(request).stats();
  std::vector<DeviceStats> devices;
  for (const wire::DeviceStats& device : stats.devices()) {
    devices.push_back({proto::describe_device(proto::read_id(device.device())), device.live_bytes(),
                       device.borrowed_bytes(), device.reserved_bytes(), device.quota_bytes(),
                       read_holders(device.largest_holders())});
  }
  return {stats.clients(),    stats.names(),          stats.storages(),
          stats.live_bytes(), stats.reserved_bytes(), stats.quota_bytes(),
          stats.segments(),   stats.tickets(),        read_holders(stats.largest_holders()),
          std::move(devices)};
}

Activity Bus::activity() {
  wire::Request request;
  request.mutable_activity();
  const wire::Activity activity = state_->call(request).activity();
  std::vector<RouteInfo> routes;
  for (const wire::RouteInfo& route : activity.routes()) {
    routes.push_back({route.name(), route.is_topic(), route.serial(), route.depth(), route.capacity(),
                      route.handles(), route.sent(), route.dropped()});
  }
  return {std::move(routes), read_holders(activity.clients()), activity.crashes(),
          activity.descriptor_limit()};
}

std::vector<std::vector<std::string>> Bus::holders(const std::vector<Storage>& storages) {
  wire::Request request;
  std::string& table = *request.mutable_list_holders();
  for (const Storage& storage : storages) {
    const detail::StorageState* known = Access::state(storage)->as_first_sent();
    proto::append_storage(table, {known != nullptr ? known->spec.id : proto::StorageId()});
  }
  if (table.size() > max_value_bytes || storages.size() > max_value_items) {
    throw base::invalid("cannot list the holders of {} storages at once", storages.size());
  }
  const wire::Reply reply = state_->call(request);
  std::vector<std::vector<std::string>> holders(storages.size());
  for (const wire::Holder& holder : reply.holders()) {
    for (const std::uint32_t index : holder.storages()) holders.at(index).push_back(holder.description());
  }
  return holders;
}

void Bus::close() {
  const detail::Lock lock(state_->link.mutex());
  state_->is_closed = true;
  state_->connection->handles().close_all_of(state_.get());
  state_->link.end_closed_waits();
}

}  // namespace tensorbus
