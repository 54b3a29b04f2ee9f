// Stands in for normfuse/kernels/cuda/intrinsics.h and for CUDA's built-ins, so that g++ compiles a kernel.
#pragma once
#include <utility>

#include "machine.h"

typedef unsigned short ushort;
typedef unsigned uint;

#define UNCHECKED static inline __attribute__((no_sanitize("thread", "bounds")))
#define __global__
#define __launch_bounds__(threads, ...)
#define __shared__ static __attribute__((section("shared_memory")))
#define alignas(bytes) __attribute__((aligned(bytes)))  // TVM writes it where C++ does not allow it
#define threadIdx machine::thread_index()
#define blockIdx machine::block_index()
#define __syncthreads machine::barrier
#define __shfl_xor_sync(mask, value, lane, width) \
  ({ static_assert(mask == ~0u && width == 32); machine::exchange(value, lane); })

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { uint x, y; };
struct alignas(16) uint4 { uint x, y, z, w; };

// Not functions: g++ does not instrument the store of a struct that a call returns.
#define MAKE(type, ...) ({ type made = {__VA_ARGS__}; made; })
#define make_float2(...) MAKE(float2, __VA_ARGS__)
#define make_float4(...) MAKE(float4, __VA_ARGS__)
#define make_uint2(...) MAKE(uint2, __VA_ARGS__)
#define make_uint4(...) MAKE(uint4, __VA_ARGS__)

extern "C" float sqrtf(float), exp2f(float), fabsf(float);

// As in CUDA, the float overloads drop a NaN.
UNCHECKED float max(float a, float b) { return __builtin_fmaxf(a, b); }
UNCHECKED float min(float a, float b) { return __builtin_fminf(a, b); }
UNCHECKED int min(int a, int b) { return a < b ? a : b; }
UNCHECKED int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

// One ulp off, as a GPU's approximations may be.
UNCHECKED float inexact(float x) { return fabsf(x) < 0x1p-126f ? 0.f : x * (1 - 0x1p-24f); }
UNCHECKED float fast_exp2(float x) { return inexact(exp2f(x)); }
UNCHECKED float fast_reciprocal(float x) { return inexact(1 / x); }

UNCHECKED uint block_size() { return machine::block_size().x; }

UNCHECKED float unpack_float16(uint bits) { return __builtin_bit_cast(_Float16, ushort(bits)); }
UNCHECKED float unpack_bfloat16(uint bits) { return __builtin_bit_cast(float, bits << 16); }
UNCHECKED uint float16_bits(float x) { return __builtin_bit_cast(ushort, _Float16(x)); }
UNCHECKED uint bfloat16_bits(float x) {
  const uint bits = __builtin_bit_cast(uint, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
UNCHECKED uint pack_float16(float low, float high) { return float16_bits(low) | float16_bits(high) << 16; }
UNCHECKED uint pack_bfloat16(float low, float high) { return bfloat16_bits(low) | bfloat16_bits(high) << 16; }

// Reads each argument at the type that the kernel declares, as the driver does.
template <class... Parameters, size_t... I>
UNCHECKED void unpack(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
UNCHECKED void call(void (*kernel)(Parameters...), void** arguments) {
  unpack(kernel, arguments, std::index_sequence_for<Parameters...>());
}

__shared__ float shared_memory_exists __attribute__((used));
extern "C" __attribute__((visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];

#define EXPORT(kernel, threads)                                    \
  extern "C" const machine::Entry kernel##_entry = {               \
      [](void** arguments) { call(kernel, arguments); }, threads,  \
      __start_shared_memory, __stop_shared_memory};
