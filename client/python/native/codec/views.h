#pragma once

#include <optional>
#include <span>

#include "client/python/native/value/tensors.h"

namespace tensorbus::python {

struct Span {
  Address begin = 0;
  Address end = 0;
};

// A framework's tensor in private memory. It becomes a Tensor together with the others of its value.
struct PrivateView {
  nb::object owner;
  Span base;     // The framework's whole allocation.
  Span covered;  // The bytes of its elements, which are none for an empty view.
  Address first = 0;
  DType dtype{};
  Dims shape;
  Dims strides;
  TensorFlags flags;
  Device device = Device::cpu();
  std::optional<Tensor> tensor{};
};

// Makes each view's tensor. Views whose bases overlap get one storage. The tensors keep no memory alive.
void wrap_together(std::span<PrivateView*> views);

}  // namespace tensorbus::python
