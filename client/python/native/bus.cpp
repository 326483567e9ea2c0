#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/bus.h>
#include <tensorbus/error.h>
#include <tensorbus/meta.h>

#include "client/python/native/codec/values.h"
#include "client/python/native/names.h"
#include "client/python/native/value/dtypes.h"
#include "client/python/native/value/tensors.h"
#include "client/python/native/waits.h"

namespace tensorbus::python {
namespace {

using nb::literals::operator""_a;
using Name = std::string_view;
using CopyArgument = std::optional<bool>;

// For this thread. Returns whether it was in one.
bool set_dry_run(bool is_on) {
  thread_local std::optional<DryRun> scope;
  const bool was_on = scope.has_value();
  is_on ? void(scope.emplace()) : scope.reset();
  return was_on;
}

// For the package's own allocations, which must be real even in a dry run.
struct OutsideDryRun {
  OutsideDryRun() = default;
  OutsideDryRun(const OutsideDryRun&) = delete;
  OutsideDryRun& operator=(const OutsideDryRun&) = delete;
  ~OutsideDryRun() { set_dry_run(was_on); }

  const bool was_on = set_dry_run(false);
};

PyTensor allocate(Bus& self, Dims shape, std::string_view dtype_name, Device device, bool zeroed,
                  bool may_plan) {
  const DType dtype = dtype_named(dtype_name);
  std::optional<OutsideDryRun> real;
  if (!may_plan) real.emplace();
  const WithoutGil released;
  return {zeroed ? self.zeros(std::move(shape), dtype, device) : self.empty(std::move(shape), dtype, device)};
}

PyTensor copy_bytes(Bus& self, Address address, std::int64_t bytes) {
  const OutsideDryRun real;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {self.copy_from(reinterpret_cast<const void*>(address), {bytes}, DType::uint8)};
}

std::vector<Storage> make_readonly(Bus& self, const std::vector<std::uint64_t>& sizes,
                                   const nb::callable& fill) {
  const WithoutGil released;
  return self.make_readonly(sizes, [&](const std::vector<Tensor>& tensors) {
    const WithGil held;
    nb::list list;
    for (const Tensor& tensor : tensors) list.append(PyTensor{tensor});
    call(fill, list);
  });
}

// The owner is dropped on a thread that must never wait for the GIL, so it only writes its number to a pipe.
PyTensor borrow(Bus& self, Address address, std::int64_t bytes, int pipe, std::uint64_t number) {
  const std::shared_ptr<const void> owner(nullptr, [=](const void* /*none*/) {
    std::ignore = TEMP_FAILURE_RETRY(write(pipe, &number, sizeof number));
  });
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  Tensor lent = self.borrow(reinterpret_cast<void*>(address), {bytes}, DType::uint8, owner);
  if (owner.use_count() == 1) {
    throw Error(
        ErrorCode::unavailable,
        "cannot borrow bytes that are lent already, to a view that torch does not have. The traceback "
        "of an interrupted call may be keeping it.");
  }
  return {std::move(lent)};
}

PyValue share(Bus& self, const PyValue& value, CopyArgument copy) {
  const WithoutGil released;
  return {self.share(value.value, copy_policy(copy), value.stream)};
}

PyValue materialize(Bus& self, const PyValue& value, std::optional<Device> device) {
  return {self.materialize(value.value, device)};
}

void publish(Bus& self, Name topic, const PyValue& value, Patience patience, CopyArgument copy) {
  // Any copy comes first, so that no attempt repeats it.
  if (value.has_private_memory || copy.value_or(false))
    return publish(self, topic, share(self, value, copy), patience, false);
  wait_for(patience, [&](Timeout timeout) {
    self.publish(topic, value.value, {timeout, copy_policy(copy), value.stream});
  });
}

// Python drops a handle in the same way whether an exception has ended its owner's work or not.
Channel channel(Bus& self, Name name, std::optional<std::size_t> capacity, bool owned) {
  return self.channel(name, {capacity, owned, false});
}

Subscription subscribe(Bus& self, Name topic, std::size_t capacity, bool blocks) {
  return self.subscribe(topic, {capacity, blocks ? Overflow::block : Overflow::drop_oldest});
}

std::string ticket(Bus& self, const PyValue& value, std::uint64_t uses, double ttl, double linger,
                   CopyArgument copy) {
  return self.ticket(value.value, {uses, Seconds(ttl), Seconds(linger), copy_policy(copy), value.stream});
}

// For a list of tensors. Those in private memory are copied, and one of another broker is refused.
void issue(Bus& self, ReservedTicket& ticket, const PyValue& value, double linger, std::uint64_t pipe,
           bool lasts_while_held) {
  if (value.has_private_memory) {
    List on_a_bus;
    std::ranges::copy_if(value.value.list(), std::back_inserter(on_a_bus), [](const Value& item) {
      return item.kind() == Value::Kind::tensor && item.tensor().storage().id();
    });
    self.share(on_a_bus, Copy::never, Stream::none());
  }
  const Copy copy = value.has_private_memory ? Copy::if_needed : Copy::never;
  self.issue(std::move(ticket), value.value,
             {.linger = Seconds(linger),
              .copy = copy,
              .stream = value.stream,
              .pipe = pipe,
              .lasts_while_held = lasts_while_held});
}

template <typename... Items>
nb::object dict(Items&&... items) {
  return nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(std::forward<Items>(items)...);
}

nb::list as_list(const std::vector<Holder>& holders) {
  nb::list list;
  for (const Holder& holder : holders)
    list.append(dict("description"_a = holder.description, "bytes"_a = holder.bytes));
  return list;
}

nb::dict stats(Bus& self) {
  const Stats stats = [&] {
    const WithoutGil released;
    return self.stats();
  }();
  nb::list devices;
  for (const DeviceStats& device : stats.devices) {
    devices.append(dict("uuid"_a = device.uuid, "live_bytes"_a = device.live_bytes,
                        "borrowed_bytes"_a = device.borrowed_bytes,
                        "reserved_bytes"_a = device.reserved_bytes, "quota_bytes"_a = device.quota_bytes,
                        "largest_holders"_a = as_list(device.largest_holders)));
  }
  return nb::borrow<nb::dict>(
      dict("clients"_a = stats.clients, "names"_a = stats.names, "storages"_a = stats.storages,
           "segments"_a = stats.segments, "tickets"_a = stats.tickets, "live_bytes"_a = stats.live_bytes,
           "reserved_bytes"_a = stats.reserved_bytes, "quota_bytes"_a = stats.quota_bytes,
           "largest_holders"_a = as_list(stats.largest_holders), "devices"_a = devices));
}

}  // namespace

void bind_bus(nb::module_& module) {
  module.def("set_dry_run", set_dry_run);
  nb::class_<ReservedTicket>(module, "ReservedTicket").def_prop_ro("text", &ReservedTicket::text);
  nb::class_<Bus> bus(module, "Bus");
  bind_names(module, bus);
  bus.def("socket", &Bus::socket_path)
      .def("broker_id", &Bus::broker_id)
      .def("allocate", allocate, "shape"_a, "dtype"_a, "device"_a, "zeroed"_a, "may_plan"_a = false)
      .def("make_readonly", make_readonly)
      .def("copy_bytes", copy_bytes, ReleasesGil())
      .def("borrow", borrow, ReleasesGil())
      .def("share", share, "value"_a, "copy"_a.none())
      .def("materialize", materialize, "value"_a, "device"_a.none(), ReleasesGil())
      .def("channel", channel, "name"_a, "capacity"_a.none(), "owned"_a, ReleasesGil())
      .def("serve", &Bus::serve, "name"_a, "capacity"_a.none(), ReleasesGil())
      .def("service", &Bus::service, ReleasesGil())
      .def("set_label", &Bus::set_label)
      .def("rejoin", &Bus::rejoin, ReleasesGil())
      .def("delete_channel", &Bus::delete_channel, ReleasesGil())
      .def("subscribe", subscribe, ReleasesGil())
      .def("publish", publish, "topic"_a, "value"_a, "patience"_a, "copy"_a.none())
      .def("reserve_ticket", &Bus::reserve_ticket)
      .def("ticket", ticket, "value"_a, "uses"_a, "ttl"_a, "linger"_a, "copy"_a.none(), ReleasesGil())
      .def("issue", issue, ReleasesGil())
      .def(
          "redeem", [](Bus& self, std::string_view text) { return PyValue{self.redeem(text)}; },
          ReleasesGil())
      .def("watch_pipe", &Bus::watch_pipe, ReleasesGil())
      .def("cancel", &Bus::cancel, ReleasesGil())
      .def("stats", stats)
      .def("close", &Bus::close, ReleasesGil());
  module.def(
      "connect",
      [](const std::optional<std::filesystem::path>& socket) {
        return socket ? connect(*socket) : connect();
      },
      "socket"_a.none(), ReleasesGil());
  module.def(
      "connect_again",
      [](const std::filesystem::path& socket, std::uint64_t broker_id) { return connect(socket, broker_id); },
      ReleasesGil());
  module.def("set_default_label", set_default_label);
  module.def("bus_of", bus_of);
}

}  // namespace tensorbus::python
