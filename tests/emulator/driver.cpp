// Stands in for libcuda.so.1. It includes the real cuda.h, so the compiler checks every name and signature.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "machine.h"

namespace {

constexpr int kDevices = 2, kVersion = 13000;

struct Launch {
  uint64_t device, stream, blocks, threads, cluster;
  uint64_t trace_end;  // How many accesses had been traced once it had run.
};

std::mutex mutex;
void* (*build_module)(const void* image);  // Gives the handle of a shared library, or null.
std::vector<Launch> launches;
std::vector<machine::Access> trace;
std::map<CUdeviceptr, CUstream> allocations;
std::vector<uint64_t> release_thresholds;  // A pool's handle is its place here, plus one.
uint64_t fresh_allocations;
double skipped_share;
unsigned sampled_blocks;
// EMULATOR_GPU="80 108" gives the compute capability and the number of multiprocessors.
const struct Gpu {
  int capability = 90, multiprocessors = 132;
  Gpu() { if (const char* text = getenv("EMULATOR_GPU")) sscanf(text, "%d %d", &capability, &multiprocessors); }
} gpu;
const bool dry = getenv("EMULATOR_DRY");
int contexts[kDevices];
thread_local std::vector<CUcontext> context_stack;
thread_local std::string last_error;

int current_device() { return context_stack.empty() ? 0 : reinterpret_cast<int*>(context_stack.back()) - contexts; }

CUresult fail(CUresult code, std::string message) { return last_error = message, code; }

}  // namespace

extern "C" {

CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_error.c_str(), CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) { return *version = kVersion, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int length, CUdevice) { return strncpy(name, "Emulated GPU", length), CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (ordinal < 0 || ordinal >= kDevices) return fail(CUDA_ERROR_INVALID_DEVICE, "no such device");
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = kDevices, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = gpu.multiprocessors, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = gpu.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = gpu.capability % 10, CUDA_SUCCESS;
    default: return fail(CUDA_ERROR_NOT_SUPPORTED, "not emulated");
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = reinterpret_cast<CUcontext>(&contexts[device]), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = context_stack.empty() ? nullptr : context_stack.back(), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  return cuCtxPushCurrent(context);
}

CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device(), CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return fail(CUDA_ERROR_INVALID_CONTEXT, "no context to pop");
  if (context) *context = context_stack.back();
  return context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  const char* text = static_cast<const char*>(code);
  if (const char* version = strncmp(text, "\177ELF", 4) ? strstr(text, ".version ") : nullptr)
    if (atof(version + 9) > 9.0) return fail(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "PTX newer than the driver");
  if (const char* target = strncmp(text, "\177ELF", 4) ? strstr(text, ".target sm_") : nullptr)
    if (atoi(target + 11) > gpu.capability) return fail(CUDA_ERROR_INVALID_PTX, "PTX for a newer GPU");
  *library = static_cast<CUlibrary>(build_module(code));
  return *library ? CUDA_SUCCESS : fail(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid");
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  *kernel = static_cast<CUkernel>(dlsym(library, (std::string(name) + "_entry").c_str()));
  return *kernel ? CUDA_SUCCESS : fail(CUDA_ERROR_NOT_FOUND, std::string("no kernel ") + name);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      properties->location.id != current_device() || properties->handleTypes || properties->maxSize)
    return fail(CUDA_ERROR_INVALID_VALUE, "bad pool");
  std::lock_guard lock(mutex);
  release_thresholds.push_back(0);
  return *pool = reinterpret_cast<CUmemoryPool>(release_thresholds.size()), CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return fail(CUDA_ERROR_NOT_SUPPORTED, "not emulated");
  return release_thresholds[reinterpret_cast<size_t>(pool) - 1] = *static_cast<uint64_t*>(value), CUDA_SUCCESS;
}

// A pool gives what exceeds its threshold back to the system at each synchronization, and must then ask again.
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t bytes, CUmemoryPool pool, CUstream stream) {
  std::lock_guard lock(mutex);
  fresh_allocations += bytes > release_thresholds[reinterpret_cast<size_t>(pool) - 1];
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

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
  if (dry) return CUDA_SUCCESS;
  const unsigned blocks = config->gridDimX, threads = config->blockDimX;
  unsigned size = 1;
  bool is_emulated = config->gridDimY == 1 && config->gridDimZ == 1 && config->blockDimY == 1 &&
                     config->blockDimZ == 1 && !config->sharedMemBytes && !extra;
  for (const CUlaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    const auto& cluster = each->value.clusterDim;
    is_emulated &= each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && cluster.y == 1 && cluster.z == 1;
    size = cluster.x;
    if (gpu.capability < 90) return fail(CUDA_ERROR_NOT_SUPPORTED, "this GPU has no clusters");
  }
  if (!is_emulated) return fail(CUDA_ERROR_NOT_SUPPORTED, "a kind of launch that is not emulated");
  if (!blocks || blocks > INT32_MAX) return fail(CUDA_ERROR_INVALID_VALUE, "grid size out of range");
  if (!size || size > machine::kMaxCluster || blocks % size) return fail(CUDA_ERROR_INVALID_CLUSTER_SIZE, "bad cluster size");
  if (!config->hStream && context_stack.empty()) return fail(CUDA_ERROR_INVALID_CONTEXT, "no stream and no context");
  std::lock_guard lock(mutex);
  // Last cluster first: CUDA promises no order, and a kernel that relies on one would rely on the other.
  const unsigned clusters = blocks / size, at_an_end = clusters - unsigned(clusters * skipped_share);
  for (uint64_t i = 0; i < (sampled_blocks ? std::min((sampled_blocks + size - 1) / size, clusters) : clusters); i++) {
    if (i >= at_an_end && i < clusters - at_an_end) continue;
    const unsigned cluster = clusters - 1 - (sampled_blocks ? i * 2654435761u % clusters : i);  // That is a prime.
    const Entry& entry = *reinterpret_cast<Entry*>(kernel);
    const Position where = {0, threads, 0, blocks, 0, size, cluster};
    if (auto fault = machine::run_cluster(entry, arguments, where, sampled_blocks ? &trace : nullptr))
      return fail(CUDA_ERROR_LAUNCH_FAILED, fault);
  }
  launches.push_back(
      {uint64_t(current_device()), reinterpret_cast<uint64_t>(config->hStream), blocks, threads, size, trace.size()});
  return CUDA_SUCCESS;
}

// What tests steer and observe.

void emulator_build_with(void* (*build)(const void*)) { build_module = build; }
void emulator_allow(uintptr_t begin, size_t bytes) { machine::allow(begin, bytes); }
void emulator_forbid_all() { machine::forbid_all(); }
void emulator_skip(double share) { skipped_share = share; }
void emulator_sample(unsigned blocks) { sampled_blocks = blocks; }
size_t emulator_launch_count() { return launches.size(); }
const Launch* emulator_launches() { return launches.data(); }
const machine::Access* emulator_trace() { return trace.data(); }
size_t emulator_unreleased() { return allocations.size(); }
size_t emulator_fresh_allocations() { return fresh_allocations; }

void emulator_reset() {
  launches.clear(), trace.clear(), machine::allow_all();
  skipped_share = sampled_blocks = fresh_allocations = 0;
}
}
