// All that generated kernels need from a header. TVM's own preamble needs a CUDA toolkit, which torch does not bring.
typedef long long int64_t;
typedef unsigned short ushort;
typedef unsigned uint;

#define INTRINSIC static __device__ __forceinline__

INTRINSIC uint block_size() { return blockDim.x; }
INTRINSIC uint grid_size() { return gridDim.x; }

// One instruction each, good to an ulp or two. Unlike exp2f and division, they spend none on subnormal results.
INTRINSIC float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INTRINSIC float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The value in the low 16 bits.
INTRINSIC float unpack_bfloat16(uint bits) { return __uint_as_float(bits << 16); }

INTRINSIC float unpack_float16(uint bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(ushort(bits)));
  return value;
}

// Two values, rounded to nearest even. PTX takes the high half first.
INTRINSIC uint pack_bfloat16(float low, float high) {
  uint bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

INTRINSIC uint pack_float16(float low, float high) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
