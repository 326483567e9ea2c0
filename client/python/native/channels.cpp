#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/channel.h>

#include "client/python/native/codec/lone_arrays.h"
#include "client/python/native/codec/values.h"
#include "client/python/native/waits.h"

namespace tensorbus::python {
namespace {

using nb::literals::operator""_a;

// A returned value would be lost to a KeyboardInterrupt that comes before the caller has stored it.
void recv_into(Receiver& self, nb::list arrived, std::size_t most, Patience patience) {
  for (Value& value : wait_for(patience, [&](Timeout timeout) { return self.recv_many(most, timeout); })) {
    arrived.append(PyValue{std::move(value)});
  }
}

void put_back(Receiver& self, const std::vector<const PyValue*>& received, Patience patience) {
  std::vector<Value> values;
  values.reserve(received.size());
  for (const PyValue* value : received) values.push_back(value->value);
  wait_once(patience, [&](Timeout /*there is always room*/) { self.put_back(values); });
}

void send(Channel& self, const PyValue& value, Patience patience, std::optional<bool> copy) {
  bool is_retry = false;
  wait_for(patience, [&](Timeout timeout) {
    // The caller has waited for room before the first attempt, so that none copies in vain.
    if (std::exchange(is_retry, true)) self.wait_for_room(timeout);
    self.send(value.value, {timeout, copy_policy(copy), value.stream});
  });
}

// False unless it is a plain array. Its owner is the caller's argument, and so cannot be resized meanwhile.
bool send_if_plain(Channel& self, nb::handle array, const nb::float_& patience) {
  std::optional<Tensor> tensor = tensor_of_lone_array(array);
  if (!tensor) return false;
  const Value value = *std::move(tensor);
  wait_for(patience, [&](Timeout timeout) {
    self.wait_for_room(timeout);
    self.send(value, timeout);
  });
  return true;
}

}  // namespace

void bind_channels(nb::module_& module) {
  nb::class_<Receiver>(module, "Receiver")
      .def("recv_into", recv_into)
      .def("put_back", put_back)
      .def("fileno", &Receiver::native_handle)
      .def("capacity", &Receiver::capacity)
      .def("depth", &Receiver::depth, ReleasesGil())
      .def("close", &Receiver::close, ReleasesGil());
  nb::class_<Lease>(module, "Lease")
      .def("value", [](const Lease& self) { return PyValue{self.value()}; })
      .def("attempt", &Lease::attempt)
      .def("done", &Lease::done)
      .def("fail", &Lease::fail)
      .def("put_back", &Lease::put_back);
  nb::class_<Channel, Receiver>(module, "Channel")
      .def("send", send, "value"_a, "patience"_a, "copy"_a.none())
      .def("send_if_plain", send_if_plain)
      .def("wait_for_room",
           [](Channel& self, Patience patience) {
             wait_for(patience, [&](Timeout timeout) { self.wait_for_room(timeout); });
           })
      .def("lease",
           [](Channel& self, Patience patience, std::uint32_t attempts) {
             return wait_for(patience, [&](Timeout timeout) { return self.lease(timeout, attempts); });
           })
      .def("abort", &Channel::abort, ReleasesGil())
      .def("serial", &Channel::serial)
      .def("flush", &Channel::flush, ReleasesGil())
      .def("finish", &Channel::finish, ReleasesGil());
  nb::class_<Subscription, Receiver>(module, "Subscription").def("dropped", &Subscription::dropped);
}

}  // namespace tensorbus::python
