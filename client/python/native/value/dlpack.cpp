#include <dlpack/dlpack.h>

#include <type_traits>

#include <tensorbus/bus.h>

#include "client/python/native/support/gil.h"
#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

// DLPack 1.0's DLManagedTensorVersioned, which the header that distributions ship lacks.
struct VersionedTensor {
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* manager_ctx = nullptr;
  void (*deleter)(VersionedTensor*) = nullptr;
  std::uint64_t flags = 0;
  DLTensor dl_tensor{};
};

constexpr std::uint64_t readonly_flag = 1;
constexpr std::uint64_t copied_flag = 2;

template <typename Managed>
constexpr const char* capsule_name =
    std::is_same_v<Managed, VersionedTensor> ? "dltensor_versioned" : "dltensor";

// It has no Python object, because a consumer may free it without the GIL, or after Python has shut down.
template <typename Managed>
struct Export {
  Export(const Tensor& tensor, const std::shared_ptr<PageSet>& page_set, bool is_on_a_bus)
      : source(tensor.to_dlpack(page_set ? page_set->map(tensor.storage()) : nullptr),
               [](DLManagedTensor* self) { self->deleter(self); }),
        address_record(tensor, is_on_a_bus ? source->dl_tensor.data : nullptr, page_set) {
    managed.dl_tensor = source->dl_tensor;
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  }

  std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)> source;
  ExportedAddress address_record;
  Managed managed{};
};

// A consumer takes the tensor over by renaming the capsule.
template <typename Managed>
void delete_unless_consumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, capsule_name<Managed>) == 0) return;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, capsule_name<Managed>));
  managed->deleter(managed);
}

template <typename Managed>
nb::object encapsulate(std::unique_ptr<Export<Managed>> exported) {
  PyObject* capsule =
      PyCapsule_New(&exported->managed, capsule_name<Managed>, delete_unless_consumed<Managed>);
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = exported.release();
  return nb::steal(capsule);
}

Tensor writable_copy_of(const Tensor& tensor) {
  const WithoutGil released;
  if (tensor.storage().kind() != StorageKind::cpu) {
    // Only a bus allocates on a GPU. A meta tensor comes back as it is, and its export is refused.
    std::optional<Bus> bus = bus_of(tensor.storage());
    return bus ? bus->share(tensor.contiguous(), Copy::always).tensor() : tensor;
  }
  // JAX copies once more what is aligned to less.
  constexpr std::align_val_t alignment{64};
  const std::shared_ptr<void> memory(operator new(tensor.size_bytes(), alignment),
                                     [](void* bytes) { operator delete(bytes, alignment); });
  tensor.copy_to(memory.get());
  return wrap(memory.get(), tensor.shape(), tensor.dtype(), memory).with_flags(tensor.flags());
}

nb::object export_as(bool is_versioned, PyTensor& leaf, bool is_copy) {
  const Tensor& tensor = leaf.tensor;
  const bool is_on_a_bus = !is_copy || tensor.storage().id();
  if (!is_versioned)
    return encapsulate(std::make_unique<Export<DLManagedTensor>>(tensor, leaf.own_page_set(), is_on_a_bus));
  auto exported = std::make_unique<Export<VersionedTensor>>(tensor, leaf.own_page_set(), is_on_a_bus);
  exported->managed.flags = (tensor.storage().readonly() ? readonly_flag : 0) | (is_copy ? copied_flag : 0);
  return encapsulate(std::move(exported));
}

}  // namespace

nb::object to_capsule(PyTensor& leaf, bool is_versioned) { return export_as(is_versioned, leaf, false); }

nb::object copy_to_capsule(const Tensor& tensor, bool is_versioned) {
  PyTensor copy{writable_copy_of(tensor)};
  return export_as(is_versioned, copy, true);
}

}  // namespace tensorbus::python
