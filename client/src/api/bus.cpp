#include <tensorbus/bus.h>
#include <tensorbus/meta.h>

#include "client/src/api/handle_calls.h"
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
  if (device.is_other())
    throw base::invalid("the bus has no memory on {}. Only a plan can stand for it.", device.name());
  proto::Layout layout = proto::Layout::dense(dtype, std::move(shape));
  bus.check_open();
  const std::uint64_t bytes = layout.extent().end;
  cuda::Gpu* const gpu = device.kind() == StorageKind::cuda ? &cuda::Gpu::at(device.index()) : nullptr;
  auto storage = device == Device::meta() ? detail::allocate_meta(&bus.memory, bytes)
                                          : detail::allocate(bus.memory, gpu, bytes, fill);
  return Access::tensor(std::move(storage), std::move(layout));
}

Value on_the_bus(const detail::BusState& bus, const Value& value, const PutOptions& options,
                 const Value* previous = nullptr) {
  bus.check_open();
  wire::Bundle bundle;
  const auto storages = detail::pack(bus.memory, value, options, bundle, previous);
  return detail::decode(bundle.nodes(), proto::read_storages(bundle.storages()), storages);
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

Value Bus::seal(const Value& value, const SealOptions& options) {
  const Copy copy = options.previous != nullptr ? Copy::always : Copy::if_needed;
  return on_the_bus(
      *state_, value,
      {.readonly = true, .copy = copy, .stream = options.stream, .upload_to = options.upload_to},
      options.previous);
}

void Bus::set_label(std::string_view label) {
  const detail::BusLock lock(*state_);
  state_->connection->set_label(label);
}

void Bus::close() {
  const detail::Lock lock(state_->link.mutex());
  state_->is_closed = true;
  const bool had_owners = state_->connection->handles().close_all_of(state_.get());
  state_->link.end_closed_waits();
  if (had_owners) detail::await_end(state_->link);
}

}  // namespace tensorbus
