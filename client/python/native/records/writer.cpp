#include <array>
#include <bit>

#include <tensorbus/error.h>

#include "client/python/native/codec/value_size.h"
#include "client/python/native/records/records.h"
#include "client/python/native/support/gil.h"

namespace tensorbus::python {
namespace {

class RecordWriter {
 public:
  RecordWriter(nb::handle take_apart, nb::list keys) : take_apart_(take_apart), keys_(std::move(keys)) {}

  void write(nb::handle node) {
    PyObject* const object = node.ptr();
    const PyTypeObject* const type = Py_TYPE(object);
    if (type == &PyUnicode_Type) return write_text(node);
    if (type == &PyLong_Type) return write_integer(node);
    if (type == &PyFloat_Type) return write_real(nb::cast<double>(node));
    if (type == &PyBool_Type) return put(nb::cast<bool>(node) ? Mark::yes : Mark::no);
    if (node.is_none()) return put(Mark::none);
    if (type == &PyBytes_Type) return put(Mark::bytes, PyBytes_AsString(object), PyBytes_Size(object));
    if (type == &PyByteArray_Type)
      return put(Mark::bytearray, PyByteArray_AsString(object), PyByteArray_Size(object));
    if (type == &PyList_Type) return write_items(Mark::list, node);
    if (type == &PyTuple_Type) return write_items(Mark::tuple, node);
    if (type == &PyDict_Type) return write_dict(node);
    const nb::object parts = call(take_apart_, node);
    if (!parts[0].is_none()) {
      put(Mark::composite);
      write_text(parts[0]);
    }
    write(parts[1]);
  }

  std::string take() { return std::move(bytes_); }

 private:
  void put(Mark mark) { bytes_.push_back(static_cast<char>(mark)); }

  void put(Mark mark, std::uint64_t number) {
    put(mark);
    for (; number >= 0x80; number >>= 7) bytes_.push_back(static_cast<char>(number | 0x80));
    bytes_.push_back(static_cast<char>(number));
  }

  void put(Mark mark, const char* data, Py_ssize_t size) {
    put(mark, static_cast<std::uint64_t>(size));
    bytes_.append(data, static_cast<std::size_t>(size));
  }

  // A file's name that is not UTF-8 has lone surrogates.
  void write_text(nb::handle text) {
    const nb::object utf8 = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
    if (!utf8.is_valid()) throw nb::python_error();
    put(Mark::text, PyBytes_AsString(utf8.ptr()), PyBytes_Size(utf8.ptr()));
  }

  void write_integer(nb::handle object) {
    std::int64_t number = 0;
    if (!nb::try_cast(object, number))
      throw Error(ErrorCode::invalid_argument, "it does not fit a signed 64-bit integer");
    put(Mark::integer, (static_cast<std::uint64_t>(number) << 1) ^ static_cast<std::uint64_t>(number >> 63));
  }

  void write_real(double number) {
    put(Mark::real);
    const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
    bytes_.append(bytes.data(), bytes.size());
  }

  // The keys are noted only as an exception passes, since most records have no fault.
  void write_at(nb::handle key, nb::handle item) try {
    check_depth(++depth_);
    size_.add({1, 0});
    write(item);
    --depth_;
  } catch (const std::exception&) {
    keys_.insert(0, key);
    throw;
  }

  // `take_apart` may let another thread change a container, so these two walk snapshots.
  void write_items(Mark mark, nb::handle items) {
    const nb::tuple snapshot(items);
    put(mark, snapshot.size());
    std::size_t index = 0;
    for (const nb::handle item : snapshot) write_at(nb::int_(index++), item);
  }

  void write_dict(nb::handle items) {
    const auto snapshot = nb::steal<nb::dict>(PyDict_Copy(items.ptr()));
    if (!snapshot.is_valid()) throw nb::python_error();
    put(Mark::dict, snapshot.size());
    for (const auto [key, item] : snapshot) {
      write_at(key, key);
      write_at(key, item);
    }
  }

  nb::handle take_apart_;
  nb::list keys_;
  std::size_t depth_ = 0;
  ValueSize size_;  // Only its items count, since a record's bytes go into shared memory.
  std::string bytes_;
};

}  // namespace

std::string write_record(nb::handle record, nb::handle take_apart, nb::list keys) {
  RecordWriter writer(take_apart, std::move(keys));
  writer.write(record);
  return writer.take();
}

}  // namespace tensorbus::python
