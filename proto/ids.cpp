#include "proto/ids.h"

#include <unistd.h>

#include "proto/errors.h"

namespace tensorbus::proto {

std::uint64_t random_word() {
  std::uint64_t word = 0;
  if (getentropy(&word, sizeof word) != 0) throw system_failure("get random numbers");
  return word;
}

}  // namespace tensorbus::proto
