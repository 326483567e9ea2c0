#include <dlpack/dlpack.h>

#include <type_traits>

#include "client/python/native/tensors.h"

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

template <typename Managed>
constexpr const char* capsule_name =
    std::is_same_v<Managed, VersionedTensor> ? "dltensor_versioned" : "dltensor";

// It has no Python object, because a consumer may free it without the GIL, or after Python has shut down.
template <typename Managed>
struct Export {
  explicit Export(const Tensor& tensor)
      : source(tensor.to_dlpack(), [](DLManagedTensor* self) { self->deleter(self); }),
        loan(tensor, source->dl_tensor.data) {
    managed.dl_tensor = source->dl_tensor;
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  }

  std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)> source;
  Loan loan;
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

}  // namespace

nb::object to_capsule(const Tensor& tensor) {
  return encapsulate(std::make_unique<Export<DLManagedTensor>>(tensor));
}

nb::object to_versioned_capsule(const Tensor& tensor) {
  auto exported = std::make_unique<Export<VersionedTensor>>(tensor);
  if (tensor.storage().readonly()) exported->managed.flags = readonly_flag;
  return encapsulate(std::move(exported));
}

}  // namespace tensorbus::python
