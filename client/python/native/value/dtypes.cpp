#include "client/python/native/value/dtypes.h"

#include <string>
#include <unordered_map>

#include <tensorbus/error.h>

namespace tensorbus::python {

const std::vector<DType>& all_dtypes() {
  static const auto* const all = [] {
    auto* found = new std::vector<DType>;
    // The numbers run from 1 with no gap.
    for (std::uint8_t number = 1;; ++number) {
      try {
        item_size(DType{number});
      } catch (const Error&) {
        return found;
      }
      found->push_back(DType{number});
    }
  }();
  return *all;
}

DType dtype_named(std::string_view name) {
  static const auto* const by_name = [] {
    auto* table = new std::unordered_map<std::string_view, DType>;
    for (const DType dtype : all_dtypes()) table->emplace(to_string(dtype), dtype);
    return table;
  }();
  if (const auto found = by_name->find(name); found != by_name->end()) return found->second;
  throw Error(ErrorCode::invalid_argument, "there is no dtype \"" + std::string(name) + "\"");
}

}  // namespace tensorbus::python
