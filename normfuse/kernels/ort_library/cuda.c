// A GPU as a device: kernels go through the CUDA driver, on the CUDA provider's stream.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "launch.h"
#include "library.h"

// These got a new version in glibc 2.34, which would keep the library from loading on an older system.
#if defined(__x86_64__) && defined(__GLIBC__)
__asm__(".symver dlopen,dlopen@GLIBC_2.2.5\n.symver dlsym,dlsym@GLIBC_2.2.5\n.symver dladdr,dladdr@GLIBC_2.2.5");
#endif

enum { MOST_LAUNCHES = 3, MOST_DEVICES = 64 };

// These mirror formats/cuda_program.py.
typedef struct {
  int64_t times, per, tile, over, most, most_per_multiprocessor;
} Extent;

typedef struct {
  const char* kernel;
  Extent blocks;
  int64_t most_warps;
  Extent warps;
  int64_t cluster;
} Launch;

typedef struct {
  Launch launches[MOST_LAUNCHES];  // Up to the first with no kernel.
  Extent records;
  int64_t lanes;
  bool whole_vectors[MAX_SIZES];
  int64_t most_batch, most_positions, least_batch, most_rows;
} LaunchPlan;

struct DeviceKernel {
  const char* ptx[2];  // Without clusters, and with them if a plan has any.
  const LaunchPlan* plans;
  void** libraries;  // One for each PTX.
};

typedef struct {
  int has_clusters, multiprocessors;
} Gpu;

// Generated: the kernels, KERNELS, which lists them, and program.py's constants.
#include "cuda_kernels.h"

const char DEVICE_PROVIDER[] = "CUDAExecutionProvider";

// The driver is looked up at run time, so building needs no CUDA toolkit. Handles and device addresses are pointers.
static int (*cuInit)(unsigned flags);
static int (*cuGetErrorString)(int status, const char** text);
static int (*cuLibraryLoadData)(void** library, const void* code, void* jit_options, void** jit_values,
                                unsigned jit_count, void* options, void** values, unsigned count);
static int (*cuLibraryGetKernel)(void** kernel, void* library, const char* name);
static LaunchKernel cuLaunchKernelEx;
static int (*cuDeviceGetCount)(int* count);
static int (*cuDeviceGetAttribute)(int* value, int attribute, int device);
static int (*cuCtxGetDevice)(int* device);
static int (*cuMemPoolCreate)(void** pool, const void* properties);
static int (*cuMemPoolSetAttribute)(void* pool, int attribute, void* value);
static int (*cuMemAllocFromPoolAsync)(void** memory, size_t bytes, void* pool, void* stream);
static int (*cuMemFreeAsync)(void* memory, void* stream);
static int (*cuMemcpyDtoDAsync_v2)(void* to, const void* from, size_t bytes, void* stream);

static char obstacle[256];
static Gpu gpus[MOST_DEVICES];

static void describe(int status, char message[256]) {
  enum { UNSUPPORTED_PTX_VERSION = 222 };
  const char* text = NULL;
  cuGetErrorString(status, &text);
  if (status == UNSUPPORTED_PTX_VERSION)
    text = "the NVIDIA driver is older than the NVRTC that built it, so update the driver, or optimize the model "
           "again with an older NVRTC.";
  snprintf(message, 256, "CUDA error %d in a normfuse kernel: %s", status, text ? text : "unknown");
}

static OrtStatus* checked(int status) {
  if (!status) return NULL;
  char message[256];
  describe(status, message);
  return ort->CreateStatus(ORT_FAIL, message);
}

// Which of a kernel's two PTX texts a GPU runs.
static int version_for(const DeviceKernel* kernel, Gpu gpu) { return gpu.has_clusters && kernel->ptx[1]; }

static int load_for(int device) {
  enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75 };
  Gpu* gpu = &gpus[device];
  int major = 0, status = cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, device);
  if (!status) status = cuDeviceGetAttribute(&gpu->multiprocessors, MULTIPROCESSOR_COUNT, device);
  gpu->has_clusters = 10 * major >= CLUSTER_CAPABILITY;
  for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS && !status; i++) {
    const int version = version_for(KERNELS[i], *gpu);
    void** library = &KERNELS[i]->libraries[version];
    if (!*library) status = cuLibraryLoadData(library, KERNELS[i]->ptx[version], NULL, NULL, 0, NULL, NULL, 0);
  }
  return status;
}

static void load_kernels(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (name = dlsym(driver, #name))
  if (!(driver && FIND(cuInit) && FIND(cuGetErrorString) && FIND(cuLibraryLoadData) && FIND(cuLibraryGetKernel) &&
        FIND(cuLaunchKernelEx) && FIND(cuDeviceGetCount) && FIND(cuDeviceGetAttribute) &&
        FIND(cuCtxGetDevice) && FIND(cuMemPoolCreate) && FIND(cuMemPoolSetAttribute) &&
        FIND(cuMemAllocFromPoolAsync) && FIND(cuMemFreeAsync) && FIND(cuMemcpyDtoDAsync_v2))) {
    snprintf(obstacle, sizeof obstacle,
             "This normfuse library needs an NVIDIA driver for CUDA %d or newer, so install one, or optimize the "
             "model for the cpu or portable target.",
             CUDA_MAJOR);
    return;
  }
  int devices = 0, status = cuInit(0);
  if (!status) status = cuDeviceGetCount(&devices);
  for (int device = 0; device < devices && device < MOST_DEVICES && !status; device++) status = load_for(device);
  if (status) describe(status, obstacle);
}

const char* device_open(void) {
  load_kernels();
  if (*obstacle) return obstacle;
  // The runtime unloads a library with its last session. The next one would then compile the PTX again, and leave
  // one more copy of it and one more pool of memory on the GPU. So the library holds on to itself.
  Dl_info self;
  if (dladdr(obstacle, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return NULL;
}

static void* stream_of(OrtKernelContext* context) {
  void* stream = NULL;
  ort->KernelContext_GetGPUComputeStream(context, &stream);  // It cannot fail.
  return stream;
}

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int current_device(int* device) {
  enum { INVALID_DEVICE = 101 };
  const int status = cuCtxGetDevice(device);
  return status ? status : *device < MOST_DEVICES ? 0 : INVALID_DEVICE;
}

static int64_t count_at(Extent count, int64_t batch, int64_t positions, Gpu gpu) {
  if (!count.times) return 0;
  if (count.most_per_multiprocessor) count.most = smaller(count.most, count.most_per_multiprocessor * gpu.multiprocessors);
  int64_t tiles = smaller(ceil_div(positions * count.per, count.tile), count.most / (batch * count.times));
  return ceil_div(batch * count.times * (tiles ? tiles : 1), count.over);
}

static bool admits(const LaunchPlan* plan, const Arguments* arguments, Gpu gpu) {
  for (int i = 0; i < MOST_LAUNCHES; i++)
    if (plan->launches[i].cluster > 1 && !gpu.has_clusters) return false;
  for (size_t i = 0; i < arguments->pointer_count; i++)
    if (plan->lanes > 1 && (uintptr_t)arguments->pointers[i] % VECTOR_BYTES) return false;
  for (size_t i = 0; i < arguments->size_count; i++)
    if (plan->whole_vectors[i] && arguments->sizes[i] % plan->lanes) return false;
  const int64_t batch = arguments->sizes[0], positions = arguments->sizes[1];
  return plan->least_batch <= batch && batch <= plan->most_batch && positions <= plan->most_positions &&
         batch * positions <= plan->most_rows;
}

static int launch_all(void* library, const LaunchPlan* plan, const Arguments* arguments, void* scratch, void* stream,
                      Gpu gpu) {
  void *table[MAX_POINTERS + 1 + MAX_SIZES], **next = table;
  for (size_t i = 0; i < arguments->pointer_count; i++) *next++ = (void*)&arguments->pointers[i];
  *next++ = &scratch;
  for (size_t i = 0; i < arguments->size_count; i++) *next++ = (void*)&arguments->sizes[i];

  const int64_t batch = arguments->sizes[0], positions = arguments->sizes[1];
  int status = 0;
  for (const Launch* launch = plan->launches; launch < plan->launches + MOST_LAUNCHES && launch->kernel && !status; launch++) {
    // A huge grid must not wrap around to a small one. The driver refuses 2^31 blocks.
    unsigned blocks = smaller(count_at(launch->blocks, batch, positions, gpu), 1u << 31);
    int64_t warps = count_at(launch->warps, 1, positions, gpu);
    unsigned threads = WARP * ceil_div(warps, ceil_div(warps, launch->most_warps));
    void* kernel;
    status = cuLibraryGetKernel(&kernel, library, launch->kernel);
    if (!status) status = launch_grid(cuLaunchKernelEx, kernel, blocks, threads, launch->cluster, stream, table);
  }
  return status;
}

OrtStatus* device_launch(OrtKernelContext* context, const DeviceKernel* kernel, const Arguments* arguments) {
  int device;
  TRY(checked(current_device(&device)));
  const Gpu gpu = gpus[device];
  const LaunchPlan* plan = kernel->plans;
  while (!admits(plan, arguments, gpu)) plan++;
  void* scratch = NULL;
  int64_t records = count_at(plan->records, arguments->sizes[0], arguments->sizes[1], gpu);
  if (records) TRY(device_allocate(context, records * RECORD_BYTES, &scratch));
  int status = launch_all(kernel->libraries[version_for(kernel, gpu)], plan, arguments, scratch, stream_of(context), gpu);
  if (scratch) device_free(context, scratch);
  return checked(status);
}

// The current device's pool. The driver's own would give its memory back at the end of every run.
static int find_pool(void** pool) {
  enum { PINNED = 1, ON_A_DEVICE = 1, RELEASE_THRESHOLD = 4 };
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void* pools[MOST_DEVICES];
  int device, status = current_device(&device);
  if (status) return status;
  pthread_mutex_lock(&lock);
  if (!pools[device]) {
    _Alignas(8) int properties[22] = {PINNED, 0, ON_A_DEVICE, device};  // A CUmemPoolProps.
    status = cuMemPoolCreate(&pools[device], properties);
    if (!status) status = cuMemPoolSetAttribute(pools[device], RELEASE_THRESHOLD, &(uint64_t){UINT64_MAX});
  }
  *pool = pools[device];
  pthread_mutex_unlock(&lock);
  return status;
}

// Stream-ordered, so that a CUDA graph can capture it and runs on other streams never share it.
OrtStatus* device_allocate(OrtKernelContext* context, size_t bytes, void** memory) {
  void* pool;
  TRY(checked(find_pool(&pool)));
  return checked(cuMemAllocFromPoolAsync(memory, bytes, pool, stream_of(context)));
}

OrtStatus* device_copy(OrtKernelContext* context, void* to, const void* from, size_t bytes) {
  return checked(cuMemcpyDtoDAsync_v2(to, from, bytes, stream_of(context)));
}

void device_free(OrtKernelContext* context, void* memory) { cuMemFreeAsync(memory, stream_of(context)); }
