#include <tensorbus/gpu_work.h>

#include "client/python/native/support/gil.h"

namespace tensorbus::python {

void bind_gpu_work(nb::module_& module) {
  nb::class_<CaptureScope>(module, "CaptureScope").def(nb::init<>(), ReleasesGil());
  module.def(
      "wait_for_stream",
      [](int gpu, std::uintptr_t stream) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        wait_for_stream(Device::cuda(gpu), reinterpret_cast<CUstream_st*>(stream));
      },
      ReleasesGil());
  module.def(
      "wait_for_all_streams", [](int gpu) { wait_for_all_streams(Device::cuda(gpu)); }, ReleasesGil());
}

}  // namespace tensorbus::python
