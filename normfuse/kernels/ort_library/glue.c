// Maps a node's tensors onto a kernel's (batch, lines, length), and runs it.
#include <stdio.h>
#include <string.h>

#include "library.h"

#define MAX_RANK 32

typedef struct {
  const int64_t* dims;
  int rank;
  void* data;
  int64_t copied_dims[MAX_RANK];
} Tensor;

typedef struct {
  const Operator* op;
  OrtKernelContext* context;
  Tensor operands[MAX_OPERANDS];
  int64_t dims[MAX_RANK];  // Of the outputs.
  int rank;
} Node;

// A variant, with the axes at which its inner batch, its lines and its length begin.
typedef struct {
  const Variant* variant;
  int inner_from, lines_from, length_from;
} Block;

static OrtStatus* refuse(const Node* node, const char* cause) {
  char message[256];
  snprintf(message, sizeof message, "normfuse %s: %s.", node->op->name, cause);
  return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

static int64_t product(const int64_t* dims, int from, int to) {
  int64_t result = 1;
  for (int axis = from; axis < to; axis++) result *= dims[axis];
  return result;
}

// The operand's size along an axis of the outputs.
static int64_t extent(const Node* node, const Tensor* tensor, int axis) {
  axis -= node->rank - tensor->rank;
  return axis < 0 ? 1 : tensor->dims[axis];
}

static int64_t elements_from(const Node* node, const Tensor* tensor, int axis) {
  axis -= node->rank - tensor->rank;
  return product(tensor->dims, axis < 0 ? 0 : axis, tensor->rank);
}

// ---- Shapes

// Leaves the sizes unread if there are more than MAX_RANK.
static OrtStatus* read_shape(const OrtValue* value, Tensor* tensor, size_t* rank) {
  ONNXTensorElementDataType type;
  if (ort_version >= SHAPES_BY_REFERENCE)
    return ort->GetTensorElementTypeAndShapeDataReference(value, &type, &tensor->dims, rank);
  OrtTensorTypeAndShapeInfo* shape;
  TRY(ort->GetTensorTypeAndShape(value, &shape));
  OrtStatus* status = ort->GetDimensionsCount(shape, rank);
  if (!status && *rank <= MAX_RANK) status = ort->GetDimensions(shape, tensor->copied_dims, *rank);
  ort->ReleaseTensorTypeAndShapeInfo(shape);
  tensor->dims = tensor->copied_dims;
  return status;
}

static OrtStatus* read_operands(Node* node) {
  for (size_t i = 0; i < node->op->operand_count; i++) {
    Tensor* tensor = &node->operands[i];
    const OrtValue* value;
    size_t rank;
    TRY(ort->KernelContext_GetInput(node->context, i, &value));
    TRY(read_shape(value, tensor, &rank));
    TRY(ort->GetTensorMutableData((OrtValue*)value, &tensor->data));
    if (rank > MAX_RANK) return refuse(node, "an input has more than 32 axes");
    tensor->rank = (int)rank;
    if (node->op->roles[i] == VECTOR || tensor->rank <= node->rank) continue;
    if (node->op->roles[i] == MODULATION) return refuse(node, "a scale or shift has more axes than the input");
    node->rank = tensor->rank;
  }
  return NULL;
}

static OrtStatus* broadcast_shapes(Node* node) {
  const Operator* op = node->op;
  for (int axis = 0; axis < node->rank; axis++) node->dims[axis] = 1;
  for (size_t i = 0; i < op->operand_count; i++) {
    const Tensor* tensor = &node->operands[i];
    if (op->roles[i] == VECTOR) {
      if (product(tensor->dims, 0, tensor->rank) == op->channels) continue;
      return refuse(node, "a weight or bias does not hold one element a channel");
    }
    for (int axis = 0; axis < node->rank; axis++) {
      int64_t size = extent(node, tensor, axis);
      if (size == 1 || size == node->dims[axis]) continue;
      if (node->dims[axis] != 1) return refuse(node, "the inputs' shapes do not broadcast");
      node->dims[axis] = size;
    }
  }
  int from = op->axis > 0 ? op->axis : node->rank + op->axis, to = op->axis > 0 ? from + 1 : node->rank;
  if (from < 0 || to > node->rank || product(node->dims, from, to) != op->channels)
    return refuse(node, "the input has another number of channels than the kernel was built for");
  return NULL;
}

static OrtStatus* pad_shape(const Node* node, int64_t dims[]) {
  const Operator* op = node->op;
  memcpy(dims, node->dims, node->rank * sizeof *dims);
  if (op->padded_axes && node->rank < 2 + op->padded_axes) return refuse(node, "the input has too few axes to pad");
  for (int i = 0; i < op->padded_axes; i++) {
    int64_t* size = &dims[node->rank - op->padded_axes + i];
    for (int side = 0; side < 2; side++)
      if (op->pads[i][side] && op->pad_mode != ZEROS && *size <= (op->pad_mode == REFLECT ? op->pads[i][side] : 0))
        return refuse(node, "the input is too small for its padding");
    *size += op->pads[i][0] + op->pads[i][1];
  }
  return NULL;
}

// ---- Choosing a variant

// One stride that walks the operand along these axes taken together, or -1 if there is none.
static int64_t merged_stride(const Node* node, const Tensor* tensor, int from, int to) {
  bool varies = false, repeats = false;
  for (int axis = from; axis < to; axis++) {
    if (node->dims[axis] == 1) continue;
    if (extent(node, tensor, axis) == 1) repeats = true;
    else varies = true;
  }
  return !repeats ? elements_from(node, tensor, to) : varies ? -1 : 0;
}

// Whether the block's kernel can read operand i in place, and with which batch, line and outer stride.
static bool readable(const Node* node, Block block, size_t i, int64_t strides[3]) {
  const Tensor* tensor = &node->operands[i];
  if (node->op->roles[i] == X) return elements_from(node, tensor, 0) == product(node->dims, 0, node->rank);
  strides[0] = merged_stride(node, tensor, block.inner_from, block.lines_from);
  strides[1] = merged_stride(node, tensor, block.lines_from, block.length_from);
  strides[2] = merged_stride(node, tensor, 0, block.inner_from);
  int64_t length = block.variant->uniform[i] ? 1 : product(node->dims, block.length_from, node->rank);
  bool walks = strides[0] >= 0 && strides[1] >= 0 && strides[2] >= 0;
  return walks && elements_from(node, tensor, block.length_from) == length;
}

// How many operands must first be expanded, or more than there are if even that would not do.
static int expansions(const Node* node, Block block) {
  int count = 0;
  int64_t strides[3];
  for (size_t i = 0; i < node->op->operand_count; i++)
    if (node->op->roles[i] != VECTOR && !readable(node, block, i, strides))
      count += block.variant->uniform[i] ? MAX_OPERANDS : 1;
  return count;
}

static Block best_block(const Node* node) {
  const Operator* op = node->op;
  Block best = {0};
  int fewest = MAX_OPERANDS;
  for (const Variant* variant = op->variants; variant < op->variants + op->variant_count; variant++) {
    if (!variant->channels_first && op->axis > 0 && product(node->dims, 2, node->rank) > 1) continue;
    int length_from = variant->channels_first ? 2 : op->axis > 0 ? 1 : node->rank + op->axis;
    // Rows are independent, so the batch may end at whichever axis suits the broadcasts.
    bool fixed = variant->channels_first || op->grouped;
    for (int lines_from = fixed ? 1 : 0; lines_from <= (fixed ? 1 : length_from); lines_from++)
      for (int inner_from = 0; inner_from <= (op->has_tables ? lines_from : 0); inner_from++) {
        Block block = {variant, inner_from, lines_from, length_from};
        int count = expansions(node, block);
        if (count < fewest) best = block, fewest = count;
      }
  }
  return best;
}

// ---- Running

// Writes the operand out in the outputs' shape, from `axis` inward.
static OrtStatus* expand(const Node* node, const Tensor* tensor, size_t size, int axis, char* to, const char* from) {
  size_t bytes = product(node->dims, axis, node->rank) * size;
  if (elements_from(node, tensor, axis) * size == bytes) return device_copy(node->context, to, from, bytes);
  size_t to_step = bytes / node->dims[axis], from_step = elements_from(node, tensor, axis + 1) * size;
  int64_t slices = extent(node, tensor, axis);
  for (int64_t i = 0; i < slices; i++)
    TRY(expand(node, tensor, size, axis + 1, to + i * to_step, from + i * from_step));
  for (size_t done = slices * to_step; done < bytes; done *= 2)
    TRY(device_copy(node->context, to + done, to, done < bytes - done ? done : bytes - done));
  return NULL;
}

static OrtStatus* launch(const Node* node, Arguments* arguments, void* expanded[]) {
  const Operator* op = node->op;
  Block block = best_block(node);
  if (!block.variant) return refuse(node, "the input has other axes than the model declares");
  int64_t lines = product(node->dims, block.lines_from, block.length_from);
  int64_t length = product(node->dims, block.length_from, node->rank);
  arguments->sizes[arguments->size_count++] = product(node->dims, 0, block.lines_from);
  arguments->sizes[arguments->size_count++] = block.variant->channels_first ? length : lines;
  int64_t inner_batch = product(node->dims, block.inner_from, block.lines_from), outer_strides[MAX_OPERANDS];
  size_t tensors = 0;
  for (size_t i = 0; i < op->operand_count; i++) {
    int64_t strides[3];
    arguments->pointers[i] = node->operands[i].data;
    if (op->roles[i] == VECTOR) continue;
    if (!readable(node, block, i, strides)) {
      size_t size = op->types[i] == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ? sizeof(float) : op->element_size;
      TRY(device_allocate(node->context, arguments->elements * size, &expanded[i]));
      TRY(expand(node, &node->operands[i], size, 0, expanded[i], node->operands[i].data));
      arguments->pointers[i] = expanded[i];
      strides[0] = lines * length, strides[1] = length, strides[2] = inner_batch * lines * length;
    }
    if (op->roles[i] == X) continue;
    for (int axis = 0; axis < 2; axis++) arguments->sizes[arguments->size_count++] = strides[axis];
    outer_strides[tensors++] = strides[2];
  }
  if (op->has_tables) {
    for (size_t i = 0; i < tensors; i++) arguments->sizes[arguments->size_count++] = outer_strides[i];
    arguments->sizes[arguments->size_count++] = inner_batch;
  }
  if (op->padded_axes) {
    arguments->sizes[arguments->size_count++] = op->padded_axes > 1 ? node->dims[node->rank - 2] : 1;
    arguments->sizes[arguments->size_count++] = node->dims[node->rank - 1];
  }
  return device_launch(node->context, block.variant->kernel, arguments);
}

OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  Node node;  // Not cleared as a whole: it is large, and a small call has no time for that.
  node.op = kernel, node.context = context, node.rank = 0;
  TRY(read_operands(&node));
  TRY(broadcast_shapes(&node));
  int64_t y_dims[MAX_RANK];
  TRY(pad_shape(&node, y_dims));
  Arguments arguments = {.pointer_count = node.op->operand_count, .elements = product(node.dims, 0, node.rank)};
  for (size_t i = 0; i < node.op->output_count; i++) {
    OrtValue* output;
    TRY(ort->KernelContext_GetOutput(context, i, i ? node.dims : y_dims, node.rank, &output));
    if (!output) return refuse(&node, "the node lacks an output");
    TRY(ort->GetTensorMutableData(output, &arguments.pointers[arguments.pointer_count++]));
  }
  if (!arguments.elements) {  // All that there can be is a border of zeros, which only a CPU writes.
    size_t bytes = product(y_dims, 0, node.rank) * node.op->element_size;
    if (bytes) memset(arguments.pointers[node.op->operand_count], 0, bytes);
    return NULL;
  }
  arguments.output_bytes = arguments.elements * node.op->output_count * node.op->element_size;
  arguments.overwrites_x = arguments.pointers[node.op->operand_count] == node.operands[0].data;
  void* expanded[MAX_OPERANDS] = {0};
  OrtStatus* status = launch(&node, &arguments, expanded);
  for (size_t i = 0; i < MAX_OPERANDS; i++)
    if (expanded[i]) device_free(context, expanded[i]);
  return status;
}
