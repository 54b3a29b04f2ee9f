// The CPU as a device: kernels run on ONNX Runtime's own thread pool.
#include <stdlib.h>
#include <string.h>

#include "library.h"

#define MAX_TASKS 256

struct DeviceKernel {
  void (*plan)(const int64_t* call, int64_t* plan);
  void (*run)(int64_t begin, int64_t end, const int64_t* call);
};

// Generated: the kernels, ELEMENTS_A_TASK, and REQUIREMENTS, a REQUIRE for each instruction set that they use.
#include "cpu_kernels.h"

const char DEVICE_PROVIDER[] = "CPUExecutionProvider";

const char* device_obstacle(void) {
#define REQUIRE(feature)                                                                     \
  if (!__builtin_cpu_supports(feature))                                                      \
    return "This normfuse library needs a CPU with " feature ", so run normfuse optimize on " \
           "this machine, or use the portable target.";
  REQUIREMENTS
  return NULL;
}

typedef struct {
  const DeviceKernel* kernel;
  int64_t call[MAX_POINTERS + 2 + MAX_SIZES];
  int64_t units, tasks;
} Job;

static void run_task(void* data, size_t task) {
  const Job* job = data;
  job->kernel->run(job->units * task / job->tasks, job->units * (task + 1) / job->tasks, job->call);
}

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

OrtStatus* device_launch(OrtKernelContext* context, const DeviceKernel* kernel, const Arguments* arguments) {
  Job job = {.kernel = kernel};
  int64_t *workspace = job.call + arguments->pointer_count, *stage = workspace + 1, plan[3];
  for (size_t i = 0; i < arguments->pointer_count; i++) job.call[i] = (intptr_t)arguments->pointers[i];
  memcpy(stage + 1, arguments->sizes, arguments->size_count * sizeof(int64_t));
  kernel->plan(job.call, plan);
  job.units = plan[0];
  job.tasks = smaller(smaller(job.units, MAX_TASKS), 1 + arguments->elements / ELEMENTS_A_TASK);

  void* memory = NULL;
  if (plan[2]) TRY(device_allocate(context, plan[2], &memory));
  *workspace = (intptr_t)memory;
  OrtStatus* status = NULL;
  for (; *stage < plan[1] && !status; ++*stage)
    status = ort->KernelContext_ParallelFor(context, run_task, job.tasks, 0, &job);
  device_free(context, memory);
  return status;
}

OrtStatus* device_allocate(OrtKernelContext* context, size_t bytes, void** memory) {
  *memory = malloc(bytes);
  return *memory ? NULL : ort->CreateStatus(ORT_FAIL, "normfuse ran out of memory.");
}

OrtStatus* device_copy(OrtKernelContext* context, void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
  return NULL;
}

void device_free(OrtKernelContext* context, void* memory) { free(memory); }
