#include <string>
#include <vector>

#include <tensorbus/error.h>

#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

// In the notation of Python's struct module.
const char* format_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return "?";
    case DType::int8:
      return "b";
    case DType::int16:
      return "h";
    case DType::int32:
      return "i";
    case DType::int64:
      return "l";
    case DType::uint8:
      return "B";
    case DType::uint16:
      return "H";
    case DType::uint32:
      return "I";
    case DType::uint64:
      return "L";
    case DType::float16:
      return "e";
    case DType::float32:
      return "f";
    case DType::float64:
      return "d";
    case DType::longdouble:
      return "g";
    case DType::complex64:
      return "Zf";
    case DType::complex128:
      return "Zd";
    case DType::clongdouble:
      return "Zg";
    default:
      throw std::runtime_error("the buffer protocol has no " + std::string(to_string(dtype)));
  }
}

struct Geometry {
  std::vector<Py_ssize_t> shape;
  std::vector<Py_ssize_t> strides;
};

bool asks(int request, int feature) { return (request & feature) == feature; }

// The order of elements that the consumer takes for granted, or 0.
char assumed_order(int request) {
  if (asks(request, PyBUF_F_CONTIGUOUS)) return 'F';
  if (asks(request, PyBUF_ANY_CONTIGUOUS)) return 'A';
  return asks(request, PyBUF_C_CONTIGUOUS) || !asks(request, PyBUF_STRIDES) ? 'C' : 0;
}

void describe(PyTensor& exporter, Py_buffer& buffer, int request) {
  const Tensor& tensor = exporter.tensor;
  if (tensor.storage().kind() == StorageKind::cuda) throw std::runtime_error("a buffer cannot be on a GPU");
  if (tensor.flags().conjugate || tensor.flags().negative) {
    throw std::runtime_error("a buffer cannot carry the conjugate and negative flags");
  }
  const void* first = asks(request, PyBUF_WRITABLE) ? tensor.data<void>() : tensor.data<const void>();
  const auto item = static_cast<Py_ssize_t>(item_size(tensor.dtype()));
  auto geometry = std::make_unique<Geometry>(Geometry{tensor.shape(), byte_strides(tensor)});
  buffer = {};
  // NumPy takes a null pointer as a request for memory of its own.
  buffer.buf = first != nullptr ? const_cast<void*>(first) : &exporter;
  buffer.len = static_cast<Py_ssize_t>(tensor.size_bytes());
  buffer.itemsize = item;
  buffer.readonly = tensor.storage().readonly() ? 1 : 0;
  buffer.ndim = static_cast<int>(geometry->shape.size());
  buffer.format = asks(request, PyBUF_FORMAT) ? const_cast<char*>(format_of(tensor.dtype())) : nullptr;
  buffer.shape = geometry->shape.data();
  buffer.strides = geometry->strides.data();
  if (const char order = assumed_order(request); order != 0 && PyBuffer_IsContiguous(&buffer, order) == 0) {
    throw std::runtime_error("the tensor is not contiguous");
  }
  if (!asks(request, PyBUF_STRIDES)) buffer.strides = nullptr;
  if (!asks(request, PyBUF_ND)) {
    buffer.ndim = 1;
    buffer.shape = nullptr;
  }
  if (!exporter.address_record) exporter.address_record = std::make_shared<ExportedAddress>(tensor, first);
  buffer.internal = geometry.release();
}

}  // namespace

int get_buffer(PyObject* exporter, Py_buffer* buffer, int request) noexcept {
  try {
    describe(nb::cast<PyTensor&>(nb::handle(exporter)), *buffer, request);
    buffer->obj = Py_NewRef(exporter);
    return 0;
  } catch (const std::exception& failure) {
    buffer->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, failure.what());
    return -1;
  }
}

void release_buffer(PyObject* /*exporter*/, Py_buffer* buffer) noexcept {
  delete static_cast<Geometry*>(buffer->internal);
}

}  // namespace tensorbus::python
