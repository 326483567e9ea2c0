// In one process, one torch.UntypedStorage for each real storage, and for a readonly one each of its
// PageSets.
#include <string>
#include <unordered_map>

#include "client/python/native/support/gil.h"
#include "client/python/native/torch/metas.h"

namespace tensorbus::python {
namespace {

// The GIL guards it. Never destroyed, because torch may free a storage at any point of the exit.
auto& weak_references() {
  static auto* const by_key = new std::unordered_map<std::string, nb::object>;
  return *by_key;
}

std::string key_of(PyTensor& view) {
  const std::string id = view.tensor.storage().id().value_or("");
  return view.own_page_set() ? id + std::to_string(view.page_set->serial()) : id;
}

// Since it was recorded, torch may have resized it or moved its bytes elsewhere.
bool stands_for(nb::handle candidate, const Storage& storage) {
  if (storage.size_bytes() == 0)
    return nb::cast<std::uint64_t>(call(nb::getattr(candidate, "nbytes"))) == storage.size_bytes();
  const std::optional<Place> place = ExportedAddress::find(
      nb::cast<Address>(call(nb::getattr(candidate, "data_ptr"))), storage.size_bytes());
  return place && place->storage == storage;
}

nb::object recorded(const Storage& storage, const std::string& key) {
  const auto found = weak_references().find(key);
  if (found == weak_references().end()) return nb::none();
  const nb::object candidate = found->second();
  return candidate.is_none() || stands_for(candidate, storage) ? candidate : nb::none();
}

PyObject* forget(PyObject* key, PyObject* reference) {
  const auto found = weak_references().find(PyBytes_AsString(key));
  if (found != weak_references().end() && found->second.is(reference)) weak_references().erase(found);
  return nb::none().release().ptr();
}

nb::object adopt(PyTensor& view, nb::object candidate) {
  static PyMethodDef callback{"forget", forget, METH_O, nullptr};
  std::string key = key_of(view);
  const nb::object on_death = nb::steal(PyCFunction_New(&callback, nb::bytes(key.c_str()).ptr()));
  if (!on_death.is_valid()) throw nb::python_error();
  // This comes before the look-up, since making an object can start the collector, and so another thread.
  nb::weakref reference(candidate, on_death);
  if (nb::object first = recorded(view.tensor.storage(), key); !first.is_none()) return first;
  weak_references().insert_or_assign(std::move(key), std::move(reference));
  return candidate;
}

// A new storage that is just this tensor takes one call of torch, in place of three.
nb::object first_view(PyTensor& leaf, nb::handle from_capsule, nb::handle new_meta) {
  const Tensor& view = leaf.tensor;
  const Storage& storage = view.storage();
  const bool is_meta = storage.kind() == StorageKind::meta;
  const bool fills_storage = view.numel() > 0 && view.is_contiguous() && !runs_backwards(view) &&
                             view.size_bytes() == storage.size_bytes();
  if (!fills_storage || view.flags().conjugate || view.flags().negative ||
      (is_meta ? has_torch_meta(storage) : weak_references().contains(key_of(leaf))))
    return nb::none();
  const nb::object tensor = is_meta ? call(new_meta, as_tuple(view.shape()), as_tuple(view.strides()))
                                    : call(from_capsule, to_capsule(leaf));
  static const nb::handle method = PyUnicode_InternFromString("untyped_storage");
  const nb::object candidate = call(nb::getattr(tensor, method));
  return (is_meta ? pair_meta(storage, candidate) : adopt(leaf, candidate)).is(candidate) ? tensor
                                                                                          : nb::none();
}

}  // namespace

void bind_torch_storages(nb::module_& module) {
  module.def("torch_storage_of",
             [](PyTensor& view) { return recorded(view.tensor.storage(), key_of(view)); });
  module.def("adopt_torch_storage", adopt);
  module.def("first_torch_view", first_view);
}

}  // namespace tensorbus::python
