// Records: values that hold all their own bytes. docs/reference/files.md gives the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "client/python/native/support/bindings.h"

namespace tensorbus::python {

// The numbers are stored.
enum class Mark : std::uint8_t {
  none = 0,
  no = 1,
  yes = 2,
  integer = 3,
  real = 4,
  text = 5,
  bytes = 6,
  bytearray = 7,
  list = 8,
  tuple = 9,
  dict = 10,
  composite = 11,
};

// For any type but the built-in ones, `take_apart` gives a tag and a dict of fields, or None and a built-in
// value. After an exception, `keys` lead to the fault.
std::string write_record(nb::handle record, nb::handle take_apart, nb::list keys);

// `assemble` makes an object from a tag and its fields. No bytes can make this read outside them.
nb::object read_record(std::span<const std::byte> bytes, nb::handle assemble);

}  // namespace tensorbus::python
