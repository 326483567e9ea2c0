#include "client/python/native/torch/metas.h"

#include <unordered_map>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/bus.h>

#include "client/python/native/value/dtypes.h"

namespace tensorbus::python {
namespace {

struct Pair {
  Storage storage;
  nb::object reference;  // A weak one, to torch's storage.
};

struct Pairs {
  std::unordered_map<void*, Pair> by_object;
  std::unordered_map<Storage, void*> by_storage;
  std::unordered_map<void*, void*> by_reference;
  // One for all, since each object that the collector tracks brings its next full pass nearer.
  nb::object on_death;
};

// Never destroyed, because torch may free a storage at any point of the exit.
Pairs& pairs() {
  static auto* const only = new Pairs;
  return *only;
}

PyObject* forget_pair(PyObject* /*self*/, PyObject* reference) {
  const auto address = pairs().by_reference.extract(reference);
  if (!address) return nb::none().release().ptr();
  const auto ended = pairs().by_object.extract(address.mapped());
  const auto found = pairs().by_storage.find(ended.mapped().storage);
  // A successor may have come while this object was dying.
  if (found != pairs().by_storage.end() && found->second == ended.key()) pairs().by_storage.erase(found);
  return nb::none().release().ptr();
}

// Making it can start the collector, and so another thread. So it comes before any look-up that must hold.
nb::object watch(nb::handle torch_storage) { return nb::weakref(torch_storage, pairs().on_death); }

const Storage& add(const Storage& storage, nb::handle torch_storage, const nb::object& reference) {
  const auto [entry, is_new] = pairs().by_object.try_emplace(torch_storage.ptr(), Pair{storage, reference});
  if (is_new) {
    pairs().by_storage.insert_or_assign(storage, torch_storage.ptr());
    pairs().by_reference.emplace(reference.ptr(), torch_storage.ptr());
  }
  return entry->second.storage;
}

nb::object torch_meta_of(const Storage& storage) {
  const auto found = pairs().by_storage.find(storage);
  return found == pairs().by_storage.end() ? nb::none() : pairs().by_object.at(found->second).reference();
}

void grow(const Storage& meta, std::int64_t bytes) {
  if (static_cast<std::uint64_t>(bytes) > meta.size_bytes())
    Tensor(meta, DType::uint8, {0}, {1}).set_storage(meta, 0, {bytes}, {1});
}

std::optional<Storage> meta_of(nb::handle torch_storage, std::int64_t bytes) {
  const auto found = pairs().by_object.find(torch_storage.ptr());
  if (found == pairs().by_object.end()) return std::nullopt;
  grow(found->second.storage, bytes);
  return found->second.storage;
}

// It keeps the GIL, since making a meta storage waits for nothing.
Storage identify(nb::handle torch_storage, std::int64_t bytes, Bus& bus) {
  if (std::optional<Storage> known = meta_of(torch_storage, bytes)) return *std::move(known);
  return add(bus.empty({bytes}, DType::uint8, Device::meta()).storage(), torch_storage, watch(torch_storage));
}

PyTensor meta_leaf(nb::handle torch_storage, std::int64_t bytes, Bus& bus, std::string_view dtype, Dims shape,
                   Dims strides, std::int64_t offset, TensorFlags flags) {
  return {{identify(torch_storage, bytes, bus), dtype_named(dtype), std::move(shape), std::move(strides),
           offset, flags}};
}

}  // namespace

bool has_torch_meta(const Storage& storage) { return pairs().by_storage.contains(storage); }

nb::object pair_meta(const Storage& storage, nb::object candidate) {
  const nb::object reference = watch(candidate);
  if (nb::object first = torch_meta_of(storage); !first.is_none()) return first;
  add(storage, candidate, reference);
  return candidate;
}

void bind_torch_metas(nb::module_& module) {
  static PyMethodDef callback{"forget", forget_pair, METH_O, nullptr};
  pairs().on_death = nb::steal(PyCFunction_New(&callback, nullptr));
  module.def("grow", grow);
  module.def("meta_of", meta_of);
  module.def("identify_meta", identify);
  module.def("meta_leaf", meta_leaf);
  module.def("torch_meta_of", torch_meta_of);
  module.def("pair_meta", pair_meta);
}

}  // namespace tensorbus::python
