#pragma once

#include <algorithm>
#include <memory>

#include <tensorbus/tensor.h>

#include "client/python/native/bindings.h"
#include "client/python/native/loans.h"

namespace tensorbus::python {

struct PrivateView;

// tensorbus.Tensor.
struct PyTensor {
  Tensor tensor;
  // From its first use as a buffer. NumPy keeps the object and releases the buffer at once.
  std::shared_ptr<Loan> loan{};
  // For a framework's view of a readonly storage: the copy-on-write bytes that it sees, with its own writes.
  std::shared_ptr<const PrivateView> as_seen{};
};

inline bool runs_backwards(const Tensor& tensor) {
  return std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; });
}

nb::object as_tuple(const Dims& numbers);

// buffer.cpp: the buffer protocol.
int get_buffer(PyObject* exporter, Py_buffer* buffer, int request) noexcept;
void release_buffer(PyObject* exporter, Py_buffer* buffer) noexcept;

// dlpack.cpp: capsules.
nb::object to_capsule(const Tensor& tensor);
nb::object to_versioned_capsule(const Tensor& tensor);

}  // namespace tensorbus::python
