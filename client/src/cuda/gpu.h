#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>

#include <tensorbus/device.h>

#include "client/src/cuda/driver.h"
#include "proto/ids.h"

namespace tensorbus::cuda {

// A GPU that this process sees. It is never destroyed, and is thread-safe.
// tensorbus works in its primary context, as the CUDA runtime does.
class Gpu {
 public:
  // In its scope, the driver does not take this thread's calls to spoil a graph that is being captured.
  class Relaxed {
   public:
    Relaxed() { driver().exchange_capture_mode(&mode_); }
    Relaxed(const Relaxed&) = delete;
    Relaxed& operator=(const Relaxed&) = delete;
    ~Relaxed() { driver().exchange_capture_mode(&mode_); }

   private:
    int mode_ = api::capture_mode_relaxed;
  };

  // Makes the context current for a scope, and makes it the first time.
  class Current {
   public:
    explicit Current(Gpu& gpu);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    Relaxed relaxed_;
  };

  // These throw unavailable, naming the GPU, and make no context.
  static Gpu& at(int index);
  static Gpu& with(proto::DeviceId uuid);
  static std::deque<Gpu>& all();

  explicit Gpu(int index);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] api::Device device() const { return device_; }
  [[nodiscard]] proto::DeviceId uuid() const { return uuid_; }
  [[nodiscard]] std::uint64_t total_bytes() const { return total_bytes_; }
  // Whether anything in this process has made the context.
  [[nodiscard]] bool is_active() const;

  // These sleep, and spoil no capture. <tensorbus/gpu_work.h> has their contracts.
  void wait_for(Stream stream);
  void wait_for_all_streams();
  // The same, but it gives stream_capture_unsupported if it has met, and spoiled, a capture that had no
  // scope.
  api::Result try_to_wait_for_all_streams();

  // These queue on a stream of the library's own, which waits for no other.
  void queue_copy(std::byte* to, std::span<const std::byte> on_device);
  void queue_upload(std::byte* to, std::span<const std::byte> on_host);
  void queue_download(std::byte* to, std::span<const std::byte> on_device);
  void queue_zeros(std::span<std::byte> on_device);
  void finish_queued();

  // Makes the calls in the context, unless that has become unusable. It serves destructors.
  template <typename Calls>
  void try_calls(const Calls& calls) noexcept {
    if (!is_started() || driver().push_context(context_) != api::success) return;
    const Relaxed relaxed;
    calls(driver());
    api::Context popped = nullptr;
    driver().pop_context(&popped);
  }

 private:
  void activate();

  int index_;
  api::Device device_ = 0;
  proto::DeviceId uuid_;
  std::size_t total_bytes_ = 0;

  std::mutex activation_;
  api::Context context_ = nullptr;
  api::Stream stream_ = nullptr;
};

}  // namespace tensorbus::cuda
