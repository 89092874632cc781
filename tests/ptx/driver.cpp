// Stands in for libcuda.so.1, as far as Triton's launcher uses it. A module is the text of its PTX.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "launch.h"

namespace {

constexpr int kSuccess = 0, kFailure = 719;
// The values of CUfunction_attribute and CUdevice_attribute that matter.
constexpr int kThreadsOfFunction = 0;
constexpr int kWarpSize = 10, kMultiprocessors = 16, kMajor = 75, kSharedBytesOfBlock = 97;

struct LaunchConfig {
  Dimensions grid, block;
  unsigned shared_bytes;
  void* stream;
};

template <class T, class Value>
int answer(T* to, Value value) {
  *to = value;
  return kSuccess;
}

}  // namespace

extern "C" {

int cuModuleLoadData(char** module, const char* text) { return answer(module, strdup(text)); }
int cuModuleGetFunction(char** function, char* module, const char*) {
  return answer(function, module);
}
int cuModuleUnload(char* module) {
  free(module);
  return kSuccess;
}

int cuLaunchKernelEx(const LaunchConfig* config, const char* function, void** arguments, void**) {
  const auto [grid, block, shared_bytes, stream] = *config;
  const Request request = {function, grid, block, shared_bytes, stream, arguments};
  return launch_on_device(&request) ? kFailure : kSuccess;
}

// The answers of an H100.
int cuFuncGetAttribute(int* value, int attribute, void*) {
  return answer(value, attribute == kThreadsOfFunction ? 1024 : 0);
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case kWarpSize:
      return answer(value, 32);
    case kMultiprocessors:
      return answer(value, 132);
    case kMajor:
      return answer(value, 9);
    case kSharedBytesOfBlock:
      return answer(value, 227 * 1024);
    default:
      return answer(value, 0);
  }
}

int cuPointerGetAttribute(uint64_t* on_device, int, uint64_t address) {
  return answer(on_device, address);
}
int cuCtxGetCurrent(const void** context) { return answer(context, &kSuccess); }
int cuCtxGetDevice(int* device) { return answer(device, 0); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuGetErrorString(int, const char** text) { return answer(text, "the call failed"); }
int cuInit(unsigned) { return kSuccess; }
int cuFuncSetAttribute(void*, int, int) { return kSuccess; }
int cuFuncSetCacheConfig(void*, int) { return kSuccess; }

// Triton links to these, and has no reason to call them.
int cuCtxGetLimit() { return kFailure; }
int cuCtxSetCurrent() { return kFailure; }
int cuCtxSetLimit() { return kFailure; }
int cuDevicePrimaryCtxRetain() { return kFailure; }
int cuPointerGetAttributes() { return kFailure; }
int cuStreamIsCapturing() { return kFailure; }

}  // extern "C"
