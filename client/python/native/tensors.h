#pragma once

#include <memory>

#include <tensorbus/tensor.h>

#include "client/python/native/bindings.h"
#include "client/python/native/loans.h"

namespace tensorbus::python {

// tensorbus.Tensor.
struct PyTensor {
  Tensor tensor;
  Framework sent_as = Framework::none;
  // From its first use as a buffer. NumPy keeps the object and releases the buffer at once.
  std::shared_ptr<Loan> loan{};
};

// buffer.cpp: the buffer protocol.
int get_buffer(PyObject* exporter, Py_buffer* buffer, int request) noexcept;
void release_buffer(PyObject* exporter, Py_buffer* buffer) noexcept;

// dlpack.cpp: capsules.
nb::object to_capsule(const Tensor& tensor);
nb::object to_versioned_capsule(const Tensor& tensor);

}  // namespace tensorbus::python
