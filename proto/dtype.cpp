#include <tensorbus/dtype.h>

#include <array>

#include "base/errors.h"

namespace tensorbus {
namespace {

struct Traits {
  std::string_view name;
  std::size_t bytes;
};

// In the order of DType.
constexpr auto all_traits = std::to_array<Traits>({
    {"bool", 1},           {"int8", 1},
    {"int16", 2},          {"int32", 4},
    {"int64", 8},          {"uint8", 1},
    {"uint16", 2},         {"uint32", 4},
    {"uint64", 8},         {"float16", 2},
    {"bfloat16", 2},       {"float32", 4},
    {"float64", 8},        {"longdouble", sizeof(long double)},
    {"complex32", 4},      {"complex64", 8},
    {"complex128", 16},    {"clongdouble", 2 * sizeof(long double)},
    {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
    {"int1", 1},           {"int2", 1},
    {"int3", 1},           {"int4", 1},
    {"int5", 1},           {"int6", 1},
    {"int7", 1},           {"uint1", 1},
    {"uint2", 1},          {"uint3", 1},
    {"uint4", 1},          {"uint5", 1},
    {"uint6", 1},          {"uint7", 1},
    {"bcomplex32", 4},     {"float8_e5m3fnu", 1},
    {"bits1x8", 1},        {"bits2x4", 1},
    {"bits4x2", 1},        {"bits8", 1},
    {"bits16", 2},
});
static_assert(all_traits.size() == static_cast<std::size_t>(DType::bits16));

const Traits& traits_of(DType dtype) {
  const auto number = static_cast<std::size_t>(dtype);
  if (number == 0 || number > all_traits.size()) throw base::invalid("{} is not a dtype", number);
  return all_traits[number - 1];
}

}  // namespace

std::size_t item_size(DType dtype) { return traits_of(dtype).bytes; }

std::string_view to_string(DType dtype) { return traits_of(dtype).name; }

}  // namespace tensorbus
