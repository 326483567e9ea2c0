#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/service.h>

#include "client/python/native/codec/values.h"
#include "client/python/native/waits.h"

namespace tensorbus::python {
namespace {

using nb::literals::operator""_a;

void recv_requests_into(Server& self, nb::list arrived, std::size_t most, Patience patience) {
  for (Request& request : wait_for(patience, [&](Timeout timeout) { return self.recv_many(most, timeout); }))
    arrived.append(std::move(request));
}

void put_requests_back(Server& self, const std::vector<Request>& requests, Patience patience) {
  wait_once(patience, [&](Timeout /*there is always room*/) { self.put_back(requests); });
}

bool answer(Request& self, const PyValue& value, bool is_last, Patience patience, std::optional<bool> copy) {
  return wait_once(patience, [&](Timeout /*no answer waits for room*/) {
    return is_last ? self.reply(value.value, copy_policy(copy), value.stream)
                   : self.send(value.value, copy_policy(copy), value.stream);
  });
}

// A call must not lose its place in line, so it waits in one piece.
Call prepare(Service& self, Patience patience) {
  return wait_once(patience, [&](Timeout timeout) { return self.prepare(timeout); });
}

void send_request(Call& self, const PyValue& value, Patience patience, std::optional<bool> copy) {
  wait_once(patience, [&](Timeout timeout) {
    self.send(value.value, {timeout, copy_policy(copy), value.stream});
  });
}

// None if there is no answer yet. Otherwise the value or None, and whether that is the last.
nb::object next_answer(Call& self, Patience patience) {
  std::optional<Call::Answer> answer =
      wait_for(patience, [&](Timeout timeout) { return self.next(timeout); });
  if (!answer) return nb::none();
  return nb::make_tuple(answer->value ? nb::cast(PyValue{*std::move(answer->value)}) : nb::none(),
                        answer->is_last);
}

}  // namespace

void bind_services(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def("value", [](const Request& self) { return PyValue{self.value()}; })
      .def("cancelled", &Request::cancelled, ReleasesGil())
      .def("answer", answer, "value"_a, "is_last"_a, "patience"_a, "copy"_a.none())
      .def("end", nb::overload_cast<>(&Request::reply), ReleasesGil())
      .def("fail", &Request::fail, ReleasesGil());
  nb::class_<Server>(module, "Server")
      .def("recv_into", recv_requests_into)
      .def("put_back", put_requests_back)
      .def("depth", &Server::depth, ReleasesGil())
      .def("close", &Server::close)
      .def("abort", &Server::abort);
  nb::class_<Call>(module, "Call")
      .def("send", send_request, "value"_a, "patience"_a, "copy"_a.none())
      .def("next", next_answer)
      .def("cancel", &Call::cancel);
  nb::class_<Service>(module, "Service")
      .def("has_room", &Service::has_room)
      .def("prepare", prepare)
      .def("depth", &Service::depth, ReleasesGil())
      .def("close", &Service::close);
}

}  // namespace tensorbus::python
