// What the three parts of an operator library share: the glue, the generated table, and one device.
#pragma once
#include <stdbool.h>

#include "ort_api.h"

#define MAX_OPERANDS 12
#define MAX_POINTERS (MAX_OPERANDS + 4)
#define MAX_SIZES (3 * MAX_OPERANDS + 2)

#define TRY(call)                \
  do {                           \
    OrtStatus* failure = (call); \
    if (failure) return failure; \
  } while (0)

// ---- The glue.

#define SHAPES_BY_REFERENCE 24  // From this version on, reading a shape allocates nothing.

extern const OrtApi* ort;
extern uint32_t ort_version;  // Entries of later versions must not be read.

// Runs a node. Its kernel is an Operator.
OrtStatus* compute(void* kernel, OrtKernelContext*);

// If the library's file has been replaced since it was loaded, registers what the file holds now.
OrtStatus* register_replacement(OrtSessionOptions*);

// ---- The generated table.

typedef struct DeviceKernel DeviceKernel;

typedef struct {
  const DeviceKernel* kernel;
  bool channels_first;
  bool uniform[MAX_OPERANDS];
} Variant;

typedef enum { X, VECTOR, RESIDUAL, MODULATION } Role;

typedef struct {
  OrtCustomOp base;  // Filled in at registration.
  const char* name;
  int64_t channels;
  int axis;
  bool grouped;
  bool has_tables;  // Then all its operands that broadcast are tables.
  size_t element_size, operand_count, output_count, variant_count;
  Role roles[MAX_OPERANDS];
  ONNXTensorElementDataType types[MAX_OPERANDS];
  const Variant* variants;
  int overwritten;     // So many of the first operands may each be the output of the same place.
  int padded_axes;     // The last so many of the first output.
  int64_t pads[2][2];  // Before and after each of them.
  enum { ZEROS, REFLECT, EDGE } pad_mode;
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
  int64_t elements, output_bytes;
  bool overwrites_x;
} Arguments;

extern const char DEVICE_PROVIDER[];

// Prepares the device, and says why the kernels cannot run on this machine, or NULL. It is called once.
const char* device_open(void);

// These take effect in the order of the calls.
OrtStatus* device_launch(OrtKernelContext*, const DeviceKernel*, const Arguments*);
OrtStatus* device_allocate(OrtKernelContext*, size_t bytes, void** memory);
OrtStatus* device_copy(OrtKernelContext*, void* to, const void* from, size_t bytes);
void device_free(OrtKernelContext*, void* memory);
