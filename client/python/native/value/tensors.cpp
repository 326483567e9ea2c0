#include "client/python/native/value/tensors.h"

#include <dlpack/dlpack.h>

#include <array>

#include <cstring>

#include <nanobind/operators.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/error.h>

#include "client/python/native/support/gil.h"
#include "client/python/native/value/dtypes.h"

namespace tensorbus::python {
namespace {

using nb::literals::operator""_a;
using IntPair = std::pair<int, int>;

IntPair dlpack_device(const PyTensor& self) {
  const Device device = self.tensor.storage().device();
  return {device.kind() == StorageKind::cuda ? kDLCUDA : kDLCPU, device.index()};
}

std::string device_of(const Storage& storage) { return storage.device().name(); }

nb::object export_dlpack(PyTensor& self, nb::handle stream, std::optional<IntPair> max_version,
                         std::optional<IntPair> device, std::optional<bool> copy) try {
  // The bus leaves no work queued on a tensor, so a consumer's stream has nothing to wait for.
  if (!stream.is_none() && dlpack_device(self).first == kDLCPU)
    throw nb::value_error("a cpu tensor takes no stream");
  if (device && device != dlpack_device(self)) throw nb::buffer_error("the tensor is not on that device");
  const bool is_versioned = max_version && max_version->first >= 1;
  if (copy.value_or(false)) return copy_to_capsule(self.tensor, is_versioned);
  if (runs_backwards(self.tensor))
    throw nb::buffer_error(
        "it has negative strides, on which some consumers abort. Use numpy(), or copy=True.");
  return to_capsule(self, is_versioned);
} catch (const Error& refusal) {
  throw nb::buffer_error(refusal.what());
}

void bind_storage(nb::module_& module) {
  nb::class_<Storage>(module, "Storage", "Bytes with an identity. Two objects are equal if their ids are.")
      .def_prop_ro(
          "id", &Storage::id,
          "32 hexadecimal digits, the same in every process. None for a meta twin that has not been sent.")
      .def_prop_ro("device", device_of, "'cpu', 'meta', or 'cuda:N' with this process's index.")
      .def_prop_ro("borrowed", &Storage::borrowed,
                   "Whether it lasts only as long as the process that lent it.")
      .def_prop_ro("nbytes", &Storage::size_bytes)
      .def_prop_ro("readonly", &Storage::readonly)
      .def(nb::self == nb::self)  // NOLINT(misc-redundant-expression)
      .def("__hash__", [](const Storage& self) { return std::hash<Storage>()(self); })
      .def("__repr__", [](const Storage& self) {
        return nb::str("<tensorbus.Storage {} {} bytes on {}>")
            .format(self.id(), self.size_bytes(), device_of(self));
      });
}

void bind_flags(nb::module_& module) {
  nb::enum_<Framework>(module, "Framework")
      .value("NONE", Framework::none)
      .value("NUMPY", Framework::numpy)
      .value("TORCH", Framework::torch);
  nb::class_<TensorFlags>(module, "Flags")
      .def(nb::init<bool, bool, bool, bool, Framework, std::uint32_t>(), "conjugate"_a = false,
           "negative"_a = false, "requires_grad"_a = false, "parameter"_a = false,
           "framework"_a = Framework::none, "private_pages"_a = 0)
      .def_ro("conjugate", &TensorFlags::conjugate)
      .def_ro("negative", &TensorFlags::negative)
      .def_ro("requires_grad", &TensorFlags::requires_grad)
      .def_ro("parameter", &TensorFlags::parameter)
      .def_ro("framework", &TensorFlags::framework)
      .def_ro("private_pages", &TensorFlags::private_pages);
}

nb::object imported(const char* module, const char* name) {
  return nb::getattr(call_python([&] { return PyImport_ImportModule(module); }), name);
}

void bind_tensor(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
       {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
       {0, nullptr}}};
  nb::class_<PyTensor>(module, "Tensor", nb::type_slots(slots.data()),
                       "A view of a storage on the bus, which belongs to no framework.")
      .def_prop_ro("shape", [](const PyTensor& self) { return as_tuple(self.tensor.shape()); })
      .def_prop_ro(
          "strides", [](const PyTensor& self) { return as_tuple(self.tensor.strides()); }, "In elements.")
      .def_prop_ro(
          "offset", [](const PyTensor& self) { return self.tensor.offset(); }, "In elements.")
      .def_prop_ro("dtype", [](const PyTensor& self) { return to_string(self.tensor.dtype()); })
      .def_prop_ro(
          "device", [](const PyTensor& self) { return self.tensor.device().name(); },
          "Its storage's, or the one that a meta view stands for.")
      .def_prop_ro("nbytes", [](const PyTensor& self) { return self.tensor.size_bytes(); })
      .def_prop_ro("storage", [](const PyTensor& self) { return self.tensor.storage(); })
      .def(
          "numpy",
          [](nb::handle self) { return call(imported("tensorbus._codec._numpy", "to_array"), self); },
          "A NumPy array over the same memory.")
      .def(
          "torch",
          [](nb::handle self) { return call(imported("tensorbus._codec._frameworks", "to_torch"), self); },
          "A torch tensor over the same memory.")
      .def(
          "__array__",
          [](nb::handle self, nb::handle dtype, nb::handle copy) {
            return call(imported("tensorbus._codec._numpy", "as_array"), self, dtype, copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__jax_array__",
           [](nb::handle self) { return call(imported("tensorbus._codec._frameworks", "to_jax"), self); })
      .def("__dlpack__", export_dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__reduce__",
           [](const PyTensor& /*self*/) {
             throw nb::type_error(
                 "cannot pickle a tensorbus.Tensor, except through multiprocessing. Pass a Bus.ticket() for "
                 "it, or its numpy().");
           })
      .def("__dlpack_device__", dlpack_device)
      .def("__repr__", [](nb::handle self) {
        const bool stands_for = nb::cast<const PyTensor&>(self).tensor.stands_for().has_value();
        return nb::str("<tensorbus.Tensor {0.dtype} {0.shape} on {1}{0.device}>")
            .format(self, stands_for ? "meta, for " : "");
      });
}

nb::object array_arguments(const PyTensor& leaf) {
  const Tensor& tensor = leaf.tensor;
  if (tensor.storage().kind() != StorageKind::cpu || tensor.flags().conjugate || tensor.flags().negative)
    return nb::none();
  const auto item = static_cast<std::int64_t>(item_size(tensor.dtype()));
  return nb::make_tuple(to_string(tensor.dtype()), tensor.storage(), as_tuple(tensor.shape()),
                        tensor.numel() > 0 ? tensor.offset() * item : 0, as_tuple(byte_strides(tensor)));
}

}  // namespace

nb::object as_tuple(const Dims& numbers) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t index = 0;
  for (const std::int64_t number : numbers)
    PyTuple_SetItem(tuple.ptr(), index++, nb::int_(number).release().ptr());
  return tuple;
}

void bind_tensors(nb::module_& module) {
  bind_storage(module);
  bind_flags(module);
  nb::class_<Device>(module, "Device").def_static("cuda", &Device::cuda).def_static("other", &Device::other);
  module.attr("CPU") = Device::cpu();
  module.attr("META") = Device::meta();
  bind_tensor(module);

  nb::list names;
  for (const DType dtype : all_dtypes()) names.append(to_string(dtype));
  module.attr("DTYPES") = nb::tuple(names);

  module.def("flags_of", [](const PyTensor& tensor) -> std::optional<TensorFlags> {
    const TensorFlags& flags = tensor.tensor.flags();
    if (flags == TensorFlags{.framework = flags.framework, .private_pages = flags.private_pages})
      return std::nullopt;
    return flags;
  });
  // It keeps the GIL, as pickling does, so that no Python thread writes to the source meanwhile.
  module.def("copy_in", [](const PyTensor& view, Address address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::memcpy(view.tensor.data<void>(), reinterpret_cast<const void*>(address), view.tensor.size_bytes());
  });
  module.def(
      "copy_out",
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      [](const PyTensor& view, Address address) { view.tensor.copy_to(reinterpret_cast<void*>(address)); },
      ReleasesGil());
  module.def("array_arguments", array_arguments);
  module.def("all_flags_of", [](const PyTensor& tensor) { return tensor.tensor.flags(); });
  module.def("is_valid", &Storage::is_valid, ReleasesGil());
  module.def("all_bytes", [](const Storage& storage) { return PyTensor{all_bytes(storage)}; });
  module.def("all_bytes", [](PyTensor& view) {
    return PyTensor{.tensor = all_bytes(view.tensor.storage()), .page_set = view.own_page_set()};
  });
  module.def("capsule", [](PyTensor& view) {
    PyTensor plain{.tensor = view.tensor.with_flags({}), .page_set = view.own_page_set()};
    return to_capsule(plain);
  });
  module.def("storage_at", [](Address address, std::uint64_t bytes) -> std::optional<Storage> {
    if (std::optional<Place> place = ExportedAddress::find(address, bytes)) return std::move(place->storage);
    return std::nullopt;
  });
  module.def("tensor_of", [](const Storage& storage, std::string_view dtype, Dims shape, Dims strides,
                             std::int64_t offset, TensorFlags flags) {
    return PyTensor{{storage, dtype_named(dtype), std::move(shape), std::move(strides), offset, flags}};
  });
}

}  // namespace tensorbus::python
