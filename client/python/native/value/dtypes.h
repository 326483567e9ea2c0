#pragma once

#include <string_view>
#include <vector>

#include <tensorbus/dtype.h>

namespace tensorbus::python {

const std::vector<DType>& all_dtypes();

// Throws invalid_argument.
DType dtype_named(std::string_view name);

}  // namespace tensorbus::python
