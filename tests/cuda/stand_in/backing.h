#pragma once

#include <memory>
#include <string>

#include "base/fd.h"
#include "tests/cuda/stand_in/driver.h"

namespace stand_in {

// One allocation's bytes: a file that counts as used while any process has a descriptor or a mapping of it.
// The kernel keeps that count, as it does for the real driver: each user has a lock on one of the file's
// bytes.
class Backing {
 public:
  enum class Role : std::uint8_t { creator, importer };

  // Both give a descriptor that has the role's lock. The first refuses if the GPU is full.
  static tensorbus::base::Fd create(Gpu gpu, std::size_t bytes);
  static tensorbus::base::Fd import(const std::string& name);
  static bool is_held(const std::string& name, Role role);
  static std::size_t used_bytes(Gpu gpu);

  // Refuses a descriptor that is no allocation. It does not keep the descriptor.
  explicit Backing(int descriptor);
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  ~Backing();

  std::string name;
  Gpu gpu = 0;
  std::size_t bytes = 0;
  std::byte* data = nullptr;
  bool is_rdma_capable = false;  // Only its creator knows.
};

}  // namespace stand_in
