#pragma once

#include <string>
#include <vector>

#include <tensorbus/value.h>

namespace tensorbus::cli {

struct Leaf {
  std::string path;  // Keys and indexes joined by dots, as in a state dict. Empty for the value itself.
  const Value* value;
};

// All that is not a list, a tuple, a dict or a composite, in order. They point into `value`.
std::vector<Leaf> leaves_of(const Value& value);

}  // namespace tensorbus::cli
