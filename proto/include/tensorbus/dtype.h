#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tensorbus/export.h>

namespace tensorbus {

/// Element types, native-endian, under the names that torch and NumPy give them.
/// The numbers are part of the wire protocol.
enum class DType : std::uint8_t {
  boolean = 1,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  longdouble,
  complex32,
  complex64,
  complex128,
  clongdouble,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< One element is a byte that holds two values, the first in its low bits.
  // torch's narrow integers take one byte each.
  int1,
  int2,
  int3,
  int4,
  int5,
  int6,
  int7,
  uint1,
  uint2,
  uint3,
  uint4,
  uint5,
  uint6,
  uint7,
  bcomplex32,  ///< Two bfloat16 values.
  float8_e5m3fnu,
  // torch's uninterpreted bits.
  bits1x8,
  bits2x4,
  bits4x2,
  bits8,
  bits16,
};

/// The bytes that one element takes. Throws invalid_argument for a number that is no dtype.
TENSORBUS_API std::size_t item_size(DType dtype);

/// "float32", "bool" and so on. Throws invalid_argument for a number that is no dtype.
TENSORBUS_API std::string_view to_string(DType dtype);

}  // namespace tensorbus
