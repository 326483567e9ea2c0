#include <tensorbus/gpu_work.h>

#include "base/errors.h"
#include "client/src/cuda/captures.h"
#include "client/src/cuda/gpu.h"

namespace tensorbus {
namespace {

cuda::Gpu& gpu_to_wait_for(Device device) {
  if (device.kind() != StorageKind::cuda) throw base::invalid("only a GPU has streams to wait for");
  return cuda::Gpu::at(device.index());
}

}  // namespace

CaptureScope::CaptureScope() { cuda::captures().begin(thread_); }
CaptureScope::~CaptureScope() { cuda::captures().end(thread_); }

void wait_for_stream(Device gpu, Stream stream) { gpu_to_wait_for(gpu).wait_for(stream); }
void wait_for_all_streams(Device gpu) { gpu_to_wait_for(gpu).wait_for_all_streams(); }

}  // namespace tensorbus
