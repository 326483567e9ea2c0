#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "tests/cuda/stand_in/driver.h"

struct CUctx_st {
  std::atomic<bool> is_active = false;
  std::atomic<bool> is_ruined = false;
};

namespace stand_in {
namespace {

std::atomic<pid_t> started_in = 0;
std::array<CUctx_st, gpu_count> contexts;

// A program may call the driver while it exits, so nothing here has a destructor.
struct ContextStack {
  std::array<CUcontext, 16> entries{};
  std::size_t depth = 0;
};
thread_local ContextStack stack;

const std::vector<Gpu>& visible() {
  static const auto* const gpus = [] {
    const char* chosen = secure_getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen == nullptr ? "0,1" : chosen);
    auto* found = new std::vector<Gpu>;
    for (std::string item; std::getline(list, item, ',');) {
      const bool is_first = item == "0" || item.starts_with("GPU-a0");
      if (!is_first && item != "1" && !item.starts_with("GPU-b0")) break;
      found->push_back(is_first ? 0 : 1);
    }
    return found;
  }();
  return *gpus;
}

const char* name_of(CUresult result) {
  switch (result) {
    case CUDA_ERROR_INVALID_VALUE:
      return "CUDA_ERROR_INVALID_VALUE";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "CUDA_ERROR_OUT_OF_MEMORY";
    case CUDA_ERROR_NO_DEVICE:
      return "CUDA_ERROR_NO_DEVICE";
    case CUDA_ERROR_INVALID_CONTEXT:
      return "CUDA_ERROR_INVALID_CONTEXT";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
      return "CUDA_ERROR_ILLEGAL_ADDRESS";
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
      return "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    default:
      return nullptr;
  }
}

}  // namespace

CUresult call(const std::function<void()>& body) try {
  require(started_in == getpid(), CUDA_ERROR_NOT_INITIALIZED);
  body();
  return CUDA_SUCCESS;
} catch (const Refusal& refusal) {
  return refusal.result;
}

CUresult locked_call(const std::function<void()>& body) {
  return call([&] {
    const std::lock_guard held(state_lock());
    body();
  });
}

CUresult unsafe_call(const std::function<void()>& body) {
  return locked_call([&] {
    note_unsafe_call();
    body();
  });
}

std::recursive_mutex& state_lock() {
  static auto* const only = new std::recursive_mutex;
  return *only;
}

const std::filesystem::path& folder() {
  static const auto* const path = new std::filesystem::path(secure_getenv("STAND_IN_CUDA_FOLDER"));
  return *path;
}

Gpu gpu_at(int ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(visible()), CUDA_ERROR_INVALID_DEVICE);
  return visible()[static_cast<std::size_t>(ordinal)];
}

int ordinal_of(Gpu gpu) {
  const auto found = std::ranges::find(visible(), gpu);
  require(found != visible().end(), CUDA_ERROR_INVALID_DEVICE);
  return static_cast<int>(found - visible().begin());
}

Gpu current_gpu() {
  require(has_context(), CUDA_ERROR_INVALID_CONTEXT);
  const CUctx_st* context = stack.entries.at(stack.depth - 1);
  require(!context->is_ruined, CUDA_ERROR_ILLEGAL_ADDRESS);
  return static_cast<Gpu>(context - contexts.data());
}

bool has_context() { return stack.depth > 0; }

void ruin_context(Gpu gpu) { contexts.at(gpu).is_ruined = true; }

}  // namespace stand_in

using namespace stand_in;  // NOLINT(google-build-using-namespace)

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (started_in != 0 && started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  if (secure_getenv("STAND_IN_CUDA_FOLDER") == nullptr || visible().empty()) return CUDA_ERROR_NO_DEVICE;
  folder();
  started_in = getpid();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = name_of(result);
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = name_of(result) == nullptr ? nullptr : "the stand-in driver refuses";
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = static_cast<int>(visible().size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] { *device = ordinal_of(gpu_at(ordinal)); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call([&] {
    std::ignore = std::snprintf(name, static_cast<std::size_t>(length), "stand-in %zu", gpu_at(device));
  });
}

// Every byte differs, so that no reordering of them goes unseen.
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return call([&] {
    std::size_t next = 0xA0 + 0x10 * gpu_at(device);
    for (char& byte : uuid->bytes) byte = static_cast<char>(next++);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return call([&] {
    gpu_at(device);
    *bytes = gpu_bytes;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call([&] {
    const bool does_rdma = gpu_at(device) == 0;
    *value = (does_rdma && attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ||
                     attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                     attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
                 ? 1
                 : 0;
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call([&] { *can = gpu_at(device) != gpu_at(peer) ? 1 : 0; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] {
    *context = &contexts.at(gpu_at(device));
    (*context)->is_active = true;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] {
    *flags = 0;
    *active = contexts.at(gpu_at(device)).is_active ? 1 : 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call([&] {
    require(context != nullptr && context->is_active, CUDA_ERROR_INVALID_CONTEXT);
    stack.entries.at(stack.depth++) = context;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return call([&] {
    require(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    --stack.depth;
    if (context != nullptr) *context = stack.entries.at(stack.depth);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call([&] { *context = stack.depth == 0 ? nullptr : stack.entries.at(stack.depth - 1); });
}
