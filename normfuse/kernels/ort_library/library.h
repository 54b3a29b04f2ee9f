// What the three parts of an operator library share: the glue, the generated table, and one device.
#pragma once
#include <stdbool.h>

#include "ort_api.h"

#define MAX_OPERANDS 7
#define MAX_POINTERS (MAX_OPERANDS + 2)
#define MAX_SIZES 8

#define TRY(call)                \
  do {                           \
    OrtStatus* failure = (call); \
    if (failure) return failure; \
  } while (0)

extern const OrtApi* ort;

// ---- The generated table.

typedef struct DeviceKernel DeviceKernel;

typedef struct {
  const DeviceKernel* kernel;
  bool channels_first;
  bool uniform[MAX_OPERANDS];
} Variant;

typedef enum { X, VECTOR, RESIDUAL, MODULATION } Role;

typedef struct {
  OrtCustomOp base;  // Filled in by the glue.
  const char* name;
  int64_t channels;
  int axis;
  bool grouped;
  size_t element_size, operand_count, output_count, variant_count;
  Role roles[MAX_OPERANDS];
  ONNXTensorElementDataType types[MAX_OPERANDS];
  const Variant* variants;
} Operator;

extern const char DOMAIN_NAME[];
extern Operator OPERATORS[];
extern const size_t OPERATOR_COUNT;

// ---- The device. It also defines a DeviceKernel for each variant, named SYMBOL_kernel.

// A variant's `pointers` and `sizes`.
typedef struct {
  void* pointers[MAX_POINTERS];
  int64_t sizes[MAX_SIZES];
  size_t pointer_count, size_count;
  int64_t elements;
} Arguments;

extern const char DEVICE_PROVIDER[];

// Why the kernels cannot run on this machine, or NULL.
const char* device_obstacle(void);

// These take effect in the order of the calls.
OrtStatus* device_launch(OrtKernelContext*, const DeviceKernel*, const Arguments*);
OrtStatus* device_allocate(OrtKernelContext*, size_t bytes, void** memory);
OrtStatus* device_copy(OrtKernelContext*, void* to, const void* from, size_t bytes);
void device_free(OrtKernelContext*, void* memory);
