#include <cstring>

#include <tensorbus/error.h>
#include <tensorbus/value.h>

#include "client/python/native/records/records.h"
#include "client/python/native/support/gil.h"

namespace tensorbus::python {
namespace {

Error damaged() { return {ErrorCode::invalid_argument, "the record is damaged"}; }

nb::object own(PyObject* made) {
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

class RecordReader {
 public:
  RecordReader(std::span<const std::byte> bytes, nb::handle assemble) : rest_(bytes), assemble_(assemble) {}

  nb::object read_all() {
    nb::object record = read(0);
    if (!rest_.empty()) throw damaged();
    return record;
  }

 private:
  nb::object read(std::size_t depth) {
    if (depth > max_value_depth) throw damaged();
    switch (static_cast<Mark>(*take(1))) {
      case Mark::none:
        return nb::none();
      case Mark::no:
        return nb::bool_(false);
      case Mark::yes:
        return nb::bool_(true);
      case Mark::integer:
        return read_integer();
      case Mark::real:
        return read_real();
      case Mark::text:
        return read_text();
      case Mark::bytes:
        return read_run(PyBytes_FromStringAndSize);
      case Mark::bytearray:
        return read_run(PyByteArray_FromStringAndSize);
      case Mark::list:
        return read_list(depth + 1);
      case Mark::tuple:
        return nb::tuple(read_list(depth + 1));
      case Mark::dict:
        return read_dict(depth + 1);
      case Mark::composite:
        return read_composite(depth + 1);
    }
    throw damaged();
  }

  const char* take(std::size_t bytes) {
    if (bytes > rest_.size()) throw damaged();
    return reinterpret_cast<const char*>(std::exchange(rest_, rest_.subspan(bytes)).data());
  }

  void expect(Mark mark) {
    if (static_cast<Mark>(*take(1)) != mark) throw damaged();
  }

  std::uint64_t read_number() {
    std::uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const std::uint64_t byte = static_cast<std::uint8_t>(*take(1));
      number |= (byte & 0x7f) << shift;
      if (byte < 0x80) return number;
    }
    throw damaged();
  }

  nb::object read_integer() {
    const std::uint64_t zigzag = read_number();
    return nb::int_(static_cast<std::int64_t>((zigzag >> 1) ^ (0 - (zigzag & 1))));
  }

  nb::object read_real() {
    double number = 0;
    std::memcpy(&number, take(sizeof number), sizeof number);
    return nb::float_(number);
  }

  template <typename Make>
  nb::object read_run(const Make& make) {
    const std::uint64_t size = read_number();
    return own(make(take(size), static_cast<Py_ssize_t>(size)));
  }

  nb::object read_text() {
    return read_run(
        [](const char* data, Py_ssize_t size) { return PyUnicode_DecodeUTF8(data, size, "surrogatepass"); });
  }

  nb::list read_list(std::size_t depth) {
    nb::list items;
    for (std::uint64_t left = read_number(); left > 0; --left) items.append(read(depth));
    return items;
  }

  nb::dict read_dict(std::size_t depth) {
    nb::dict items;
    for (std::uint64_t left = read_number(); left > 0; --left) {
      const nb::object key = read(depth);
      items[key] = read(depth);
    }
    return items;
  }

  nb::object read_composite(std::size_t depth) {
    expect(Mark::text);
    const nb::object tag = read_text();
    expect(Mark::dict);
    return call(assemble_, tag, read_dict(depth));
  }

  std::span<const std::byte> rest_;
  nb::handle assemble_;
};

}  // namespace

nb::object read_record(std::span<const std::byte> bytes, nb::handle assemble) {
  return RecordReader(bytes, assemble).read_all();
}

}  // namespace tensorbus::python
