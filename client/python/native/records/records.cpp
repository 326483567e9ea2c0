#include "client/python/native/records/records.h"

#include <algorithm>

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/error.h>

#include "client/python/native/support/gil.h"
#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

// Records that lie end to end in `data`. Each has its end in `ends`.
class Chunk {
 public:
  Chunk(Tensor data, Tensor ends, std::int64_t first)
      : data_(checked(std::move(data), DType::uint8)),
        ends_(checked(std::move(ends), DType::int64)),
        bytes_(static_cast<const std::byte*>(data_.data<const void>()), data_.size_bytes()),
        offsets_(static_cast<const std::uint64_t*>(ends_.data<const void>()),
                 static_cast<std::size_t>(ends_.numel())),
        first_(first) {}

  [[nodiscard]] std::int64_t end() const { return first_ + std::ssize(offsets_); }

  [[nodiscard]] std::span<const std::byte> at(std::int64_t index) const {
    const auto place = static_cast<std::size_t>(index - first_);
    const std::uint64_t from = place == 0 ? 0 : offsets_[place - 1];
    const std::uint64_t to = offsets_[place];
    if (from > to || to > bytes_.size())
      throw Error(ErrorCode::invalid_argument, "the list's index is damaged");
    return bytes_.subspan(from, to - from);
  }

 private:
  static Tensor checked(Tensor tensor, DType dtype) {
    if (tensor.dtype() != dtype || !tensor.is_contiguous() || tensor.storage().kind() != StorageKind::cpu)
      throw Error(ErrorCode::invalid_argument, "the list's chunks are damaged");
    return tensor;
  }

  Tensor data_;
  Tensor ends_;
  std::span<const std::byte> bytes_;
  std::span<const std::uint64_t> offsets_;
  std::int64_t first_;
};

class Records {
 public:
  Records(const std::vector<std::pair<PyTensor, PyTensor>>& chunks, nb::object assemble)
      : assemble_(std::move(assemble)) {
    for (const auto& [data, ends] : chunks)
      count_ = chunks_.emplace_back(data.tensor, ends.tensor, count_).end();
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

  [[nodiscard]] nb::object read(nb::handle number) const {
    const nb::object integer = call_python([&] { return PyNumber_Index(number.ptr()); });
    Py_ssize_t index = PyNumber_AsSsize_t(integer.ptr(), PyExc_IndexError);
    if (index == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    if (index < -count_ || index >= count_) {
      throw nb::index_error(
          ("there is no record " + std::to_string(index) + " in a list of " + std::to_string(count_))
              .c_str());
    }
    if (index < 0) index += count_;
    return read_record(std::ranges::upper_bound(chunks_, index, {}, &Chunk::end)->at(index), assemble_);
  }

 private:
  std::vector<Chunk> chunks_;
  std::int64_t count_ = 0;
  nb::object assemble_;
};

}  // namespace

void bind_records(nb::module_& module) {
  nb::class_<Records>(module, "Records")
      .def(nb::init<const std::vector<std::pair<PyTensor, PyTensor>>&, nb::object>())
      .def("count", &Records::count)
      .def("read", &Records::read, nb::arg().none());
  module.def(
      "write_record",
      [](nb::handle record, nb::handle take_apart, nb::list keys) {
        const std::string bytes = write_record(record, take_apart, std::move(keys));
        return nb::bytes(bytes.data(), bytes.size());
      },
      nb::arg().none(), nb::arg(), nb::arg());
  module.def("read_record", [](const nb::bytes& bytes, nb::handle assemble) {
    return read_record({static_cast<const std::byte*>(bytes.data()), bytes.size()}, assemble);
  });
}

}  // namespace tensorbus::python
