// How the stand-ins for CUDA's runtime and driver reach Device in device.py.
#pragma once

struct Dimensions {
  unsigned x, y, z;
};

struct Request {
  const char* kernel;
  Dimensions grid, block;
  unsigned shared_bytes;
  void* stream;
  void** arguments;
};

// Python sets it. It returns whether the launch failed.
extern "C" {
bool (*launch_on_device)(const Request*);
}
