// A kernel's launches in one call from Python. cuda_driver.py fills in a Prepared once for each shape.
#include "launch.h"

enum { MOST_LAUNCHES = 3, MOST_SIZES = 38, MOST_POINTERS = 16, VECTOR_BYTES = 16 };

typedef struct {
  void* kernel;
  uint64_t blocks, threads, cluster;
} Grid;

typedef struct {
  int (*cuCtxPushCurrent)(void* context);
  int (*cuCtxPopCurrent)(void** context);
  LaunchKernel cuLaunchKernelEx;
  void* context;
  uint64_t pointer_count;
  Grid if_aligned[MOST_LAUNCHES], otherwise[MOST_LAUNCHES];  // Up to the first with no kernel.
  int64_t sizes[MOST_SIZES];
} Prepared;

// `call` holds the stream, the tensors' addresses and the scratch memory's.
__attribute__((visibility("default"))) int launch(const Prepared* prepared, const uint64_t* call) {
  void *arguments[MOST_POINTERS + 1 + MOST_SIZES], **next = arguments;
  uint64_t low_bits = 0;
  for (uint64_t i = 1; i <= prepared->pointer_count + 1; i++) *next++ = (void*)&call[i], low_bits |= call[i];
  for (int i = 0; i < MOST_SIZES; i++) *next++ = (void*)&prepared->sizes[i];
  const Grid* grids = low_bits % VECTOR_BYTES ? prepared->otherwise : prepared->if_aligned;

  // The default stream means the current context's. This thread may have another device's, or none yet.
  int status = prepared->cuCtxPushCurrent(prepared->context);
  if (status) return status;
  for (const Grid* grid = grids; grid < grids + MOST_LAUNCHES && grid->kernel && !status; grid++)
    status = launch_grid(prepared->cuLaunchKernelEx, grid->kernel, grid->blocks, grid->threads, grid->cluster,
                         (void*)call[0], arguments);
  prepared->cuCtxPopCurrent(&(void*){0});
  return status;
}
