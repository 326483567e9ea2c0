// Pairs the bus's storages with torch's. A process has one torch.UntypedStorage for each storage, and for a
// readonly one on the cpu, one for each of its PageSets.
#include <string>
#include <unordered_map>
#include <variant>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/bus.h>

#include "client/python/native/support/gil.h"
#include "client/python/native/value/dtypes.h"
#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

// A meta storage is its own key, and so lives as long as torch's does. A real one goes by its id, since
// torch's storage keeps it through its bytes, and must let go of it when it moves.
using PairKey = std::variant<Storage, std::string>;

struct Pair {
  PairKey key;
  nb::object reference;  // A weak one, to torch's storage.
  void* object;
};

// The GIL guards them.
struct Pairs {
  std::unordered_map<void*, Pair> by_reference;
  std::unordered_map<PairKey, const Pair*> by_key;
  std::unordered_map<void*, const Pair*> metas_by_object;
  // One for all, since each object that the collector tracks brings its next full pass nearer.
  nb::object on_death;
};

// Never destroyed, because torch may free a storage at any point of the exit.
Pairs& pairs() {
  static auto* const only = new Pairs;
  return *only;
}

PairKey key_of(PyTensor& view) {
  const Storage& storage = view.tensor.storage();
  if (storage.kind() == StorageKind::meta) return storage;
  const std::string id = storage.id().value_or("");
  return view.own_page_set() ? id + std::to_string(view.page_set->serial()) : id;
}

PyObject* forget_pair(PyObject* /*self*/, PyObject* reference) {
  if (const auto ended = pairs().by_reference.extract(reference)) {
    const Pair& pair = ended.mapped();
    pairs().metas_by_object.erase(pair.object);
    // The key may have got a new torch storage while this one was dying.
    if (const auto found = pairs().by_key.find(pair.key);
        found != pairs().by_key.end() && found->second == &pair)
      pairs().by_key.erase(found);
  }
  return nb::none().release().ptr();
}

// Older releases of torch keep a storage's object for as long as its tensors live, but not from the cycle
// collector. That would clear its attributes and its weak references, if garbage had the last reference to
// it.
void hide_from_the_collector(nb::handle torch_storage) {
  if (PyObject_IS_GC(torch_storage.ptr()) != 0) PyObject_GC_UnTrack(torch_storage.ptr());
}

// Making it can start the collector, and so let another thread run. So it comes before any look-up that must
// hold.
nb::object watch(nb::handle torch_storage) {
  hide_from_the_collector(torch_storage);
  return nb::weakref(torch_storage, pairs().on_death);
}

void add_pair(const PairKey& key, nb::handle torch_storage, const nb::object& reference) {
  const Pair& pair =
      pairs().by_reference.emplace(reference.ptr(), Pair{key, reference, torch_storage.ptr()}).first->second;
  pairs().by_key.insert_or_assign(key, &pair);
  if (std::holds_alternative<Storage>(key)) pairs().metas_by_object.emplace(pair.object, &pair);
}

// Since a real storage was paired, torch may have resized it or moved its bytes elsewhere.
bool still_stands_for(nb::handle candidate, const Storage& storage) {
  if (storage.kind() == StorageKind::meta) return true;
  if (storage.size_bytes() == 0) return nb::cast<std::uint64_t>(call(nb::getattr(candidate, "nbytes"))) == 0;
  const std::optional<Place> place = ExportedAddress::find(
      nb::cast<Address>(call(nb::getattr(candidate, "data_ptr"))), storage.size_bytes());
  return place && place->storage == storage;
}

nb::object paired(const Storage& storage, const PairKey& key) {
  const auto found = pairs().by_key.find(key);
  if (found == pairs().by_key.end()) return nb::none();
  const nb::object candidate = found->second->reference();
  if (candidate.is_none()) return nb::none();
  // Those releases must also be told that Python has the object again, or its last tensor would empty it.
  static const nb::handle method = PyUnicode_InternFromString("_fix_weakref");
  call(nb::getattr(candidate, method));
  return still_stands_for(candidate, storage) ? candidate : nb::none();
}

// Returns the candidate, unless the storage has one already.
nb::object adopt(PyTensor& view, nb::object candidate) {
  const PairKey key = key_of(view);
  const nb::object reference = watch(candidate);
  if (nb::object first = paired(view.tensor.storage(), key); !first.is_none()) return first;
  add_pair(key, candidate, reference);
  return candidate;
}

// A new storage that is just this tensor takes one call of torch, in place of three.
nb::object first_view(PyTensor& leaf, nb::handle from_capsule, nb::handle new_meta) {
  const Tensor& view = leaf.tensor;
  const bool fills_storage = view.numel() > 0 && view.is_contiguous() && !runs_backwards(view) &&
                             view.size_bytes() == view.storage().size_bytes();
  if (!fills_storage || view.flags().conjugate || view.flags().negative ||
      pairs().by_key.contains(key_of(leaf)))
    return nb::none();
  const nb::object tensor = view.storage().kind() == StorageKind::meta
                                ? call(new_meta, as_tuple(view.shape()), as_tuple(view.strides()))
                                : call(from_capsule, to_capsule(leaf));
  static const nb::handle method = PyUnicode_InternFromString("untyped_storage");
  const nb::object candidate = call(nb::getattr(tensor, method));
  return adopt(leaf, candidate).is(candidate) ? tensor : nb::none();
}

void grow(const Storage& meta, std::int64_t bytes) {
  if (static_cast<std::uint64_t>(bytes) > meta.size_bytes())
    Tensor(meta, DType::uint8, {0}, {1}).set_storage(meta, 0, {bytes}, {1});
}

std::optional<Storage> meta_of(nb::handle torch_storage, std::int64_t bytes) {
  const auto found = pairs().metas_by_object.find(torch_storage.ptr());
  if (found == pairs().metas_by_object.end()) return std::nullopt;
  const auto& meta = std::get<Storage>(found->second->key);
  grow(meta, bytes);
  return meta;
}

// It keeps the GIL, since making a meta storage waits for nothing.
Storage identify(nb::handle torch_storage, std::int64_t bytes, Bus& bus) {
  if (std::optional<Storage> known = meta_of(torch_storage, bytes)) return *std::move(known);
  const nb::object reference = watch(torch_storage);
  if (std::optional<Storage> of_another_thread = meta_of(torch_storage, bytes))
    return *std::move(of_another_thread);
  Storage fresh = bus.empty({bytes}, DType::uint8, Device::meta()).storage();
  add_pair(fresh, torch_storage, reference);
  return fresh;
}

PyTensor meta_leaf(nb::handle torch_storage, std::int64_t bytes, Bus& bus, std::string_view dtype, Dims shape,
                   Dims strides, std::int64_t offset, TensorFlags flags) {
  return {{identify(torch_storage, bytes, bus), dtype_named(dtype), std::move(shape), std::move(strides),
           offset, flags}};
}

}  // namespace

void bind_torch_storages(nb::module_& module) {
  static PyMethodDef callback{"forget", forget_pair, METH_O, nullptr};
  pairs().on_death = nb::steal(PyCFunction_New(&callback, nullptr));
  module.def("torch_storage_of", [](PyTensor& view) { return paired(view.tensor.storage(), key_of(view)); });
  module.def("hide_from_the_collector", hide_from_the_collector);
  module.def("adopt_torch_storage", adopt);
  module.def("first_torch_view", first_view);
  module.def("grow", grow);
  module.def("meta_of", meta_of);
  module.def("identify_meta", identify);
  module.def("meta_leaf", meta_leaf);
}

}  // namespace tensorbus::python
