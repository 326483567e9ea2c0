#pragma once

#include <cstddef>

namespace tensorbus::detail {

// Adds one to a count for a scope.
class Counted {
 public:
  explicit Counted(std::size_t& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::size_t& count_;
};

}  // namespace tensorbus::detail
