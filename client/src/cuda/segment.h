#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "client/src/cuda/memory.h"

namespace tensorbus::cuda {

// A segment of a GPU, as this process knows it. Making and destroying one calls no driver, so a connection's
// lock may be held. Thread-safe.
class Segment {
 public:
  struct Facts {
    proto::DeviceId device;
    std::uint64_t bytes = 0;
    bool readonly = false;
    bool borrowed = false;
  };

  // This process's own.
  Segment(const Facts& facts, Mapped mapped) : facts_(facts), kept_(std::move(mapped)) {}
  // Another's, with a descriptor or else a handle.
  Segment(const Facts& facts, base::Fd descriptor, std::string ipc_handle)
      : facts_(facts), descriptor_(std::move(descriptor)), ipc_handle_(std::move(ipc_handle)) {}
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] const Facts& facts() const { return facts_; }

  // Returns the segment's start. `use` is a storage's share in the mapping, which only this call may set.
  //
  // An allocation stays mapped for the next storage. A borrowed block is closed with its last use, because
  // its lender may free it once the holds are given back. Throws owner_gone, unavailable or out_of_memory.
  std::byte* open(Mapped& use);

  void mark_owner_gone() { owner_gone_ = true; }
  [[nodiscard]] bool is_owner_gone() const { return owner_gone_; }
  void throw_if_owner_gone() const;

 private:
  const Facts facts_;
  std::atomic<bool> owner_gone_ = false;

  std::mutex mutex_;
  base::Fd descriptor_;  // Until it is mapped.
  std::string ipc_handle_;
  Mapped kept_;
  std::weak_ptr<std::byte> opened_;
};

}  // namespace tensorbus::cuda
