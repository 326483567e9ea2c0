#include "proto/ids.h"

#include <unistd.h>

#include "base/errors.h"

namespace tensorbus::proto {

std::uint64_t random_word() {
  std::uint64_t word = 0;
  if (getentropy(&word, sizeof word) != 0) throw base::system_failure("get random numbers");
  return word;
}

std::string describe_device(DeviceId device) {
  const std::string hex = fmt::format("{:016x}{:016x}", device.high, device.low);
  return fmt::format("GPU-{}-{}-{}-{}-{}", hex.substr(0, 8), hex.substr(8, 4), hex.substr(12, 4),
                     hex.substr(16, 4), hex.substr(20));
}

}  // namespace tensorbus::proto
