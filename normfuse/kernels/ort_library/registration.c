// Registers the operators with ONNX Runtime, beside those of any other normfuse library.
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

#define OLDEST_VERSION 17    // The first that lends its thread pool.
#define IN_PLACE_VERSION 18  // The first that asks whether an operator may overwrite its inputs.

const OrtApi* ort;
uint32_t ort_version;

// ---- The operators

#define OPERATOR(op) ((const Operator*)(op))

static const char* name(const OrtCustomOp* op) { return OPERATOR(op)->name; }
static const char* provider(const OrtCustomOp* op) { return DEVICE_PROVIDER; }
static size_t input_count(const OrtCustomOp* op) { return OPERATOR(op)->operand_count; }
static size_t output_count(const OrtCustomOp* op) { return OPERATOR(op)->output_count; }
static ONNXTensorElementDataType input_type(const OrtCustomOp* op, size_t i) { return OPERATOR(op)->types[i]; }
static ONNXTensorElementDataType output_type(const OrtCustomOp* op, size_t i) { return OPERATOR(op)->types[0]; }
static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp* op, size_t i) { return INPUT_OUTPUT_REQUIRED; }
static OrtMemType on_device(const OrtCustomOp* op, size_t i) { return OrtMemTypeDefault; }
static void destroy(void* kernel) {}

static OrtStatus* create(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
  *kernel = (void*)op;
  return NULL;
}

// The runtime may then put output i where input i lies, if nothing else reads that.
static size_t overwrites(size_t count, int** inputs, int** outputs) {
  static int places[] = {0, 1};
  *inputs = *outputs = places;
  return count;
}

static size_t overwrites_one(int** inputs, int** outputs) { return overwrites(1, inputs, outputs); }
static size_t overwrites_two(int** inputs, int** outputs) { return overwrites(2, inputs, outputs); }
static void release_places(int* inputs, int* outputs) {}

static const OrtCustomOp CALLBACKS = {
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = required,
    .GetOutputCharacteristic = required,
    .GetInputMemoryType = on_device,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .ReleaseMayInplace = release_places,
};

// ---- One domain for all the libraries of a SessionOptions
//
// ONNX Runtime refuses two domains of one name, and two operators of one name in a domain. So the first library
// leaves the address of a Registry in the options, and later ones add what it lacks. An operator's name holds a
// digest of its spec, so whichever library came first computes the same. Libraries of every later release read
// these two structs. They are never freed, as nothing tells a library that the options are gone.

#define REGISTRY_KEY "normfuse.registry"
#define OWNER_KEY "normfuse.owner"  // The address of the options that the registry's domain was last added to.

typedef struct Registered {
  const char* name;
  struct Registered* next;
} Registered;

typedef struct {
  OrtCustomOpDomain* domain;
  Registered* operators;
} Registry;

static OrtStatus* out_of_memory(void) { return ort->CreateStatus(ORT_FAIL, "normfuse ran out of memory."); }

// Gives NULL if there is no such entry.
static OrtStatus* read_address(OrtSessionOptions* options, const char* key, void** address) {
  char text[32] = "0";
  int exists;
  TRY(ort->HasSessionConfigEntry(options, key, &exists));
  if (exists) TRY(ort->GetSessionConfigEntry(options, key, text, &(size_t){sizeof text}));
  *address = (void*)(uintptr_t)atoll(text);
  return NULL;
}

static OrtStatus* write_address(OrtSessionOptions* options, const char* key, const void* address) {
  char text[32];
  snprintf(text, sizeof text, "%" PRIdPTR, (intptr_t)address);
  return ort->AddSessionConfigEntry(options, key, text);
}

extern int Py_IsInitialized(void) __attribute__((weak));  // It is NULL outside Python.

static OrtStatus* find_registry(OrtSessionOptions* options, Registry** registry) {
  void* owner;
  TRY(read_address(options, REGISTRY_KEY, (void**)registry));
  TRY(read_address(options, OWNER_KEY, &owner));
  // Python's get_session_options copies the entries without the domains. The C API's clone keeps both.
  const bool has_lost_the_domain = owner && owner != options && Py_IsInitialized;
  if (*registry && !has_lost_the_domain) return NULL;
  if (!(*registry = calloc(1, sizeof **registry))) return out_of_memory();
  TRY(ort->CreateCustomOpDomain(DOMAIN_NAME, &(*registry)->domain));
  TRY(ort->AddCustomOpDomain(options, (*registry)->domain));
  TRY(write_address(options, REGISTRY_KEY, *registry));
  return write_address(options, OWNER_KEY, options);
}

static OrtStatus* add_if_new(Registry* registry, const Operator* op) {
  for (const Registered* known = registry->operators; known; known = known->next)
    if (!strcmp(known->name, op->name)) return NULL;
  Registered* added = malloc(sizeof *added);
  if (!added) return out_of_memory();
  *added = (Registered){op->name, registry->operators};
  registry->operators = added;
  return ort->CustomOpDomain_Add(registry->domain, &op->base);
}

// ---- The entry point

// Why the library cannot be used, or NULL.
static const char* set_up(const OrtApiBase* base) {
  // Asking for a version that the runtime lacks would print a warning. Release 1.N has version N.
  const char* release = base->GetVersionString();
  int newest = atoi(release) > 1 ? SHAPES_BY_REFERENCE : atoi(strchr(release, '.') + 1);
  if (newest < OLDEST_VERSION) return "This normfuse library needs ONNX Runtime 1.17 or newer.";
  ort_version = newest < SHAPES_BY_REFERENCE ? newest : SHAPES_BY_REFERENCE;
  ort = base->GetApi(ort_version);
  for (Operator* op = OPERATORS; op < OPERATORS + OPERATOR_COUNT; op++) {
    op->base = CALLBACKS;
    op->base.version = ort_version < IN_PLACE_VERSION ? ort_version : IN_PLACE_VERSION;
    if (op->overwritten) op->base.GetMayInplace = op->overwritten > 1 ? overwrites_two : overwrites_one;
  }
  return device_open();
}

__attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                    const OrtApiBase* base) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static bool is_set_up;
  static const char* obstacle;
  pthread_mutex_lock(&lock);
  if (!is_set_up) obstacle = set_up(base), is_set_up = true;
  pthread_mutex_unlock(&lock);
  if (obstacle) return base->GetApi(1)->CreateStatus(ORT_FAIL, obstacle);

  // Its own operators follow even so: the caller may have named the old file, under the name of a backup.
  TRY(register_replacement(options));
  Registry* registry;
  TRY(find_registry(options, &registry));
  for (size_t i = 0; i < OPERATOR_COUNT; i++) TRY(add_if_new(registry, &OPERATORS[i]));
  return NULL;
}
