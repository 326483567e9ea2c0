#pragma once

#include <cuda.h>

#include <future>
#include <optional>

#include "tests/support/fixture.h"

// The suite runs against whichever libcuda.so.1 is loaded. It reads and writes GPU memory through the driver,
// never through the library that it tests, and it leaves no context current for that library to lean on.
namespace tensorbus::testing {

inline constexpr Device gpu0 = Device::cuda(0);
inline constexpr Device gpu1 = Device::cuda(1);

// Makes the calls with this GPU's context current.
void on_gpu(int index, const std::function<void()>& calls);
// Throws unless it is success.
void must(CUresult result);

int gpu_count();
std::string uuid_of(int index);
std::int64_t free_gpu_bytes();
// Whether the first GPU comes to have about so much free memory.
bool gpu_memory_returns_to(std::int64_t free_bytes);
// One of the stand-in's counters, "opens", "pins" or "spins". Nothing with the real driver.
std::optional<std::uint64_t> count_of(const std::string& calls);

enum class Allocator : std::uint8_t { plain, stream_ordered, virtual_memory };
// Private memory of the first GPU, which is freed with the last copy of the result.
std::shared_ptr<std::byte> gpu_memory(std::int64_t bytes, Allocator allocator = Allocator::plain);

// A stream of the first GPU that waits for no other.
CUstream side_stream();
// These take a contiguous tensor.
void queue_fill(const Tensor& tensor, int byte, CUstream stream);
void queue_copy(const Tensor& to, const Tensor& from, CUstream stream);
Tensor filled(const Tensor& tensor, int byte);
std::string bytes_on_gpu(const Tensor& tensor);
bool is_all(const Tensor& tensor, int byte);
void finish(CUstream stream);

// As a slow kernel does, it holds up what is queued behind it.
void queue_delay(CUstream stream);
// The same until it is opened.
class Gate {
 public:
  explicit Gate(CUstream stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open();

 private:
  CUstream stream_;
  std::optional<std::promise<void>> opening_{std::in_place};
  std::future<void> opened_ = opening_->get_future();
};

enum class Sort : std::uint8_t { owned, borrowed };
// A uint8 tensor on the first GPU, whose bytes are all the same.
Tensor make(Bus& bus, Sort sort, std::int64_t bytes, int byte);

enum class Route : std::uint8_t { name, made_name, channel, topic, ticket };
inline constexpr std::array all_routes{Route::name, Route::made_name, Route::channel, Route::topic,
                                       Route::ticket};

// Both ends of every route. A receiver must exist before the value is sent.
class Routes {
 public:
  explicit Routes(Bus bus, bool receives = true);

  // Returns what receive() needs to hear.
  std::string send(Route route, const Value& value, Stream stream = {});
  Value receive(Route route, const std::string& word);

 private:
  Bus bus_;
  Channel channel_;
  std::optional<Subscription> subscription_;
  std::uint64_t sent_ = 0;
};

class CudaTest : public BusTest {
 protected:
  explicit CudaTest(BrokerOptions options = {});

  // Of the first GPU.
  DeviceStats gpu_stats();
};

}  // namespace tensorbus::testing
