// Stands in for the CUDA runtime, so that the objects of the CUDA library launch on the
// interpreter.
#include <cstddef>
#include <map>

#include "launch.h"

namespace {

// An error is a number to the library, which asks for its text.
constexpr int kSuccess = 0, kFailure = 1;

std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

}  // namespace

extern "C" {

// If the tests set this, it is the device's answer to everything.
const char* device_error;

const char* cudaGetErrorString(int) { return device_error ? device_error : "the launch failed"; }
int cudaFuncGetAttributes(void*, const void*) { return device_error ? kFailure : kSuccess; }

int cudaLaunchKernel(const void* function, Dimensions grid, Dimensions block, void** arguments,
                     size_t shared_bytes, void* stream) {
  const char* name = kernel_names().at(function);
  const Request request = {name, grid, block, unsigned(shared_bytes), stream, arguments};
  return device_error || launch_on_device(&request) ? kFailure : kSuccess;
}

// The code that nvcc adds calls these when the library is loaded.
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  kernel_names()[function] = name;
}
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

// It refers to these for launches with <<< >>>, which the library does not make.
int __cudaGetKernel() { return kFailure; }
int __cudaLaunchKernel() { return kFailure; }
int __cudaPopCallConfiguration() { return kFailure; }

}  // extern "C"
