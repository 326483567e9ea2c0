#pragma once

#include <optional>
#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

#include "client/python/native/support/bindings.h"

namespace tensorbus::python {

struct PyValue {
  Value value;
  nb::object tree{};  // It keeps the value's private memory alive.
  bool has_private_memory = false;
  // The GPUs that it lies on. Python waits for torch's streams there, and the client for this one.
  std::vector<int> gpus{};
  Stream stream = Stream::none();
};

// The keys from a value's root to where a walk is. After an exception they lead to the fault.
class Path {
 public:
  explicit Path(nb::list keys) : keys_(std::move(keys)) {}

  [[nodiscard]] std::size_t depth() const { return keys_.size(); }
  void enter(nb::handle key) { keys_.append(key); }
  void leave() { nb::del(keys_[depth() - 1]); }

 private:
  nb::list keys_;
};

inline Copy copy_policy(std::optional<bool> copy) {
  if (!copy) return Copy::if_needed;
  return *copy ? Copy::always : Copy::never;
}

}  // namespace tensorbus::python
