#pragma once

#include <optional>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

#include "client/python/native/bindings.h"

namespace tensorbus::python {

struct PyValue {
  Value value;
  nb::object tree{};  // It keeps the value's private memory alive.
  bool has_private_memory = false;
};

inline Copy copy_policy(std::optional<bool> copy) {
  if (!copy) return Copy::if_needed;
  return *copy ? Copy::always : Copy::never;
}

}  // namespace tensorbus::python
