// One launch through the CUDA driver, for torch's launcher and ONNX Runtime's. It needs no CUDA toolkit.
#pragma once
#include <stdint.h>

// CUlaunchAttribute, with the only value that is used here, and CUlaunchConfig.
typedef struct {
  int id, padding;
  unsigned cluster[3];
  char rest_of_value[52];
} __attribute__((aligned(8))) LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

// The type of cuLaunchKernelEx.
typedef int (*LaunchKernel)(const LaunchConfig*, void* kernel, void** arguments, void** extra);

enum { CLUSTER_DIMENSION = 4 };

// A GPU that has no clusters refuses the attribute, so a cluster of one goes without it.
static inline int launch_grid(LaunchKernel launch_kernel, void* kernel, unsigned blocks, unsigned threads,
                              unsigned cluster, void* stream, void** arguments) {
  LaunchAttribute attribute = {CLUSTER_DIMENSION, 0, {cluster, 1, 1}, {0}};
  const LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, 0, stream, &attribute, cluster > 1};
  return launch_kernel(&config, kernel, arguments, 0);
}
