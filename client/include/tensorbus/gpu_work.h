#pragma once

#include <thread>

#include <tensorbus/device.h>
#include <tensorbus/export.h>

namespace tensorbus {

/// Keep one from before cudaStreamBeginCapture until after cudaStreamEndCapture.
///
/// Before the library gives back a tensor's memory, it waits for all streams. That would spoil the capture of
/// a graph, and CUDA shows a library no capture on a non-blocking stream. While a scope lives, such waits are
/// put off. It makes no CUDA call. The Python package keeps one for each of torch's captures.
class TENSORBUS_API CaptureScope {
 public:
  CaptureScope();
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;
  ~CaptureScope();

 private:
  std::thread::id thread_ = std::this_thread::get_id();
};

/// Sleeps until the work that is queued on this stream of a GPU is done. For a stream that is being captured
/// it throws invalid_argument, and leaves the capture whole.
TENSORBUS_API void wait_for_stream(Device gpu, Stream stream);

/// The same for all this process's streams there, once no CaptureScope lives. Throws invalid_argument if this
/// thread has made one of those.
TENSORBUS_API void wait_for_all_streams(Device gpu);

}  // namespace tensorbus
