#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/fd.h"
#include "client/src/memory/overlays.h"
#include "proto/limits.h"
#include "proto/segment_file.h"

namespace tensorbus::detail {

// A whole segment, at an address that lets the kernel use huge pages. It needs no descriptor once it is made.
// A sealed segment is mapped for reading only, and a staged one is left out of forked children.
class Mapping {
 public:
  // Checks the file's seals and size first, so that no access can be a SIGBUS.
  Mapping(const base::Fd& file, proto::SegmentState state);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] bool readonly() const { return readonly_; }

  // Backs untouched pieces with memory, in huge pages where the kernel has them. Throws out_of_memory.
  void populate(proto::Pieces pieces) const;
  // Gives these pages' memory back to the system. They read as zeros afterwards. Returns false on failure.
  [[nodiscard]] bool punch(std::uint64_t offset, std::uint64_t bytes) const;
  // Puts private zeros in the file's place, at one stroke. If that fails, the file cannot be sealed.
  void leave_file() const;

  // Of a sealed segment: further views of the same pages, in which a write changes a private copy.
  [[nodiscard]] Overlays& overlays() const { return *overlays_; }

 private:
  std::uint64_t bytes_;
  bool readonly_;
  std::byte* data_;
  std::unique_ptr<Overlays> overlays_;
};

// A piece-aligned range of addresses with nothing in it. `bytes` are whole pages.
std::byte* reserve_addresses(std::uint64_t bytes);

// Whether this process may map so much more.
bool has_addresses_for(std::uint64_t bytes);

// Both where a storage of this size starts, and what its size is rounded up to.
std::uint64_t alignment_for(std::uint64_t bytes);

}  // namespace tensorbus::detail
