// The rules of stream capture. The graphs themselves are empty.
#include <map>
#include <thread>

#include "tests/cuda/stand_in/driver.h"

namespace stand_in {
namespace {

struct Capture {
  StreamFacts stream;
  CUstreamCaptureMode mode;
  cuuint64_t id;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalidated = false;
};

std::map<CUstream, Capture>& captures() {
  static auto* const all = new std::map<CUstream, Capture>;
  return *all;
}

thread_local CUstreamCaptureMode mode_of_thread = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <typename Predicate>
void forbid_beside(const Predicate& conflicts, CUresult refusal = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
  const std::lock_guard held(state_lock());
  bool has_conflict = false;
  for (auto& [stream, capture] : captures()) {
    if (conflicts(stream, capture)) capture.is_invalidated = has_conflict = true;
  }
  require(!has_conflict, refusal);
}

bool is_legacy(CUstream stream) { return stream == nullptr || stream == CU_STREAM_LEGACY; }
bool blocks_legacy(const Capture& capture) {
  return capture.stream.is_blocking && capture.stream.gpu == current_gpu();
}

}  // namespace

void note_unsafe_call() {
  forbid_beside([](CUstream /*any*/, const Capture& capture) {
    if (mode_of_thread == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return mode_of_thread == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void note_wait_for_context() {
  forbid_beside([](CUstream /*any*/, const Capture& capture) { return capture.stream.gpu == current_gpu(); });
}

void note_wait_for_stream(CUstream stream) {
  forbid_beside([&](CUstream captured, const Capture& /*any*/) { return captured == stream; });
  note_unsafe_call();
}

bool is_captured(CUstream stream) {
  if (is_legacy(stream)) {
    forbid_beside([](CUstream /*any*/, const Capture& capture) { return blocks_legacy(capture); },
                  CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const std::lock_guard held(state_lock());
  return captures().contains(stream);
}

}  // namespace stand_in

using namespace stand_in;  // NOLINT(google-build-using-namespace)

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, mode_of_thread); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static cuuint64_t last_id = 0;
  return locked_call([&] {
    require(!is_legacy(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(captures().emplace(stream, Capture{facts_of(stream), mode, ++last_id}).second,
            CUDA_ERROR_ILLEGAL_STATE);
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return locked_call([&] {
    const auto ended = captures().extract(stream);
    require(!ended.empty(), CUDA_ERROR_ILLEGAL_STATE);
    require(!ended.mapped().is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = reinterpret_cast<CUgraph>(stream);
  });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
  return locked_call([&] {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    for (const auto& [captured, capture] : captures()) {
      require(!is_legacy(stream) || !blocks_legacy(capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      if (captured != stream) continue;
      *status =
          capture.is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
      if (id != nullptr) *id = capture.id;
      if (graph != nullptr) *graph = reinterpret_cast<CUgraph>(stream);
    }
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
