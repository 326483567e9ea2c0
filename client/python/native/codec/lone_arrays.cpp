#include "client/python/native/codec/lone_arrays.h"

#include <array>

#include "client/python/native/codec/values.h"
#include "client/python/native/support/gil.h"
#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

constexpr std::array plain_dtypes{DType::float32, DType::int64, DType::uint8,   DType::float64, DType::int32,
                                  DType::float16, DType::int16, DType::boolean, DType::int8};

struct Numpy {
  nb::handle ndarray;
  std::array<nb::handle, plain_dtypes.size()> dtypes;  // NumPy has one object for each.
  nb::handle base;
  nb::handle dtype;
};

// Its references are never given back.
Numpy numpy;

}  // namespace

std::optional<Tensor> tensor_of_lone_array(nb::handle array) {
  const auto* const dtype =
      std::ranges::find(numpy.dtypes, nb::getattr(array, numpy.dtype).ptr(), &nb::handle::ptr);
  // An array with a base may lie on the bus.
  if (dtype == numpy.dtypes.end() || !nb::getattr(array, numpy.base).is_none()) return std::nullopt;
  Py_buffer buffer{};
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  Dims shape(buffer.shape, buffer.shape + buffer.ndim);
  void* const data = buffer.buf;
  // A buffer does not show the stride of a dimension that has one element or none.
  const bool is_plain = PyBuffer_IsContiguous(&buffer, 'C') != 0 &&
                        std::ranges::all_of(shape, [](std::int64_t size) { return size > 1; });
  PyBuffer_Release(&buffer);
  if (!is_plain) return std::nullopt;
  return wrap(data, std::move(shape), plain_dtypes.at(static_cast<std::size_t>(dtype - numpy.dtypes.begin())))
      .with_flags({.framework = Framework::numpy});
}

nb::object lone_array_of(const Tensor& tensor) {
  const auto* const dtype = std::ranges::find(plain_dtypes, tensor.dtype());
  if (dtype == plain_dtypes.end() || tensor.flags() != TensorFlags{.framework = Framework::numpy} ||
      tensor.storage().kind() != StorageKind::cpu || tensor.numel() == 0) {
    return nb::none();
  }
  return call(numpy.ndarray, as_tuple(tensor.shape()),
              numpy.dtypes.at(static_cast<std::size_t>(dtype - plain_dtypes.begin())),
              nb::cast(PyTensor{all_bytes(tensor.storage())}),
              nb::int_(tensor.offset() * static_cast<std::int64_t>(item_size(tensor.dtype()))),
              as_tuple(byte_strides(tensor)));
}

void bind_lone_arrays(nb::module_& native) {
  native.def("encode_lone_array", [](nb::handle array) {
    std::optional<Tensor> tensor = tensor_of_lone_array(array);
    return tensor ? nb::cast(PyValue{*std::move(tensor), nb::borrow(array), true}) : nb::none();
  });
  const nb::module_ module = nb::module_::import_("numpy");
  numpy.ndarray = nb::getattr(module, "ndarray").release();
  numpy.base = PyUnicode_InternFromString("base");
  numpy.dtype = PyUnicode_InternFromString("dtype");
  for (std::size_t at = 0; at < plain_dtypes.size(); ++at)
    numpy.dtypes.at(at) = module.attr("dtype")(std::string(to_string(plain_dtypes.at(at))).c_str()).release();
}

}  // namespace tensorbus::python
