// Stands in for libcuda.so.1. It includes the real cuda.h, so the compiler checks every name and signature.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "machine.h"

namespace {

constexpr int kDevices = 2;

struct Launch {
  uint64_t device, stream, blocks, threads;
};

std::mutex mutex;
std::vector<std::pair<std::string, void*>> libraries;  // a real image, and the same source built for the CPU
std::vector<Launch> launches;
std::map<CUdeviceptr, CUstream> allocations;
double skipped_share;
int contexts[kDevices];
thread_local std::vector<CUcontext> context_stack;
thread_local std::string last_error;

CUresult fail(CUresult code, std::string message) { return last_error = message, code; }

}  // namespace

extern "C" {

CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_error.c_str(), CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (ordinal < 0 || ordinal >= kDevices) return fail(CUDA_ERROR_INVALID_DEVICE, "no such device");
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = reinterpret_cast<CUcontext>(&contexts[device]), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return fail(CUDA_ERROR_INVALID_CONTEXT, "no context to pop");
  if (context) *context = context_stack.back();
  return context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  std::lock_guard lock(mutex);
  const char* given = static_cast<const char*>(code);
  for (auto& [image, handle] : libraries)
    if (std::mismatch(image.begin(), image.end(), given).first == image.end())
      return *library = static_cast<CUlibrary>(handle), CUDA_SUCCESS;
  return fail(CUDA_ERROR_INVALID_IMAGE, "unknown image");
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  *kernel = static_cast<CUkernel>(dlsym(library, (std::string(name) + "_entry").c_str()));
  return *kernel ? CUDA_SUCCESS : fail(CUDA_ERROR_NOT_FOUND, std::string("no kernel ") + name);
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, size_t bytes, CUstream stream) {
  std::lock_guard lock(mutex);
  void* memory = memset(malloc(bytes), 0xff, bytes);
  allocations[*pointer = reinterpret_cast<CUdeviceptr>(memory)] = stream;
  machine::allow(*pointer, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  std::lock_guard lock(mutex);
  auto found = allocations.find(pointer);
  if (found == allocations.end() || found->second != stream) return fail(CUDA_ERROR_INVALID_VALUE, "bad free");
  allocations.erase(found);
  free(reinterpret_cast<void*>(pointer));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || extra)
    return fail(CUDA_ERROR_NOT_SUPPORTED, "a kind of launch that is not emulated");
  if (!blocks || blocks > INT32_MAX) return fail(CUDA_ERROR_INVALID_VALUE, "grid size out of range");
  if (!stream && context_stack.empty()) return fail(CUDA_ERROR_INVALID_CONTEXT, "no stream and no context");
  std::lock_guard lock(mutex);
  const uint64_t device = context_stack.empty() ? 0 : reinterpret_cast<int*>(context_stack.back()) - contexts;
  launches.push_back({device, reinterpret_cast<uint64_t>(stream), blocks, threads});
  // Last block first: CUDA promises no order, and a kernel that relies on one would rely on the other.
  for (unsigned block = blocks; block-- > unsigned(blocks * skipped_share);)
    if (auto fault = machine::run_block(*reinterpret_cast<machine::Entry*>(kernel), arguments, block, threads))
      return fail(CUDA_ERROR_LAUNCH_FAILED, fault);
  return CUDA_SUCCESS;
}

// What tests steer and observe.

void emulator_add_library(const char* image, size_t bytes, void* handle) {
  std::lock_guard lock(mutex);
  libraries.emplace(libraries.begin(), std::string(image, bytes), handle);
}

void emulator_allow(uintptr_t begin, size_t bytes) { machine::allow(begin, bytes); }
void emulator_forbid_all() { machine::forbid_all(); }
void emulator_reset() { launches.clear(), skipped_share = 0; }
void emulator_skip(double share) { skipped_share = share; }
size_t emulator_launch_count() { return launches.size(); }
const Launch* emulator_launches() { return launches.data(); }
size_t emulator_unreleased() { return allocations.size() + context_stack.size(); }
}
