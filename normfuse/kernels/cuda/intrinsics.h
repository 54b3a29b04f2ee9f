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

// a * b + c on two 16-bit values at once, rounded once. Before sm_90 bfloat16 has no other arithmetic.
INTRINSIC uint fma_bfloat16x2(uint a, uint b, uint c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

INTRINSIC uint fma_float16x2(uint a, uint b, uint c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Thread block clusters. For an older GPU their instructions become comments, and each block is a cluster of one.
// `build.with_clusters` turns those comments back into instructions, which spares a second compilation.
#if __CUDA_ARCH__ >= 900
#define SM_90(instruction) instruction
#else
#define SM_90(instruction) "// sm_90: " instruction
#endif

INTRINSIC int cluster_size() {
  int size = 1;
  asm(SM_90("mov.u32 %0, %%cluster_nctarank;") : "+r"(size));
  return size;
}

INTRINSIC int cluster_rank() {
  int rank = 0;
  asm(SM_90("mov.u32 %0, %%cluster_ctarank;") : "+r"(rank));
  return rank;
}

// Says only that this block has started. It orders no memory accesses.
INTRINSIC void cluster_arrive_relaxed() { asm volatile(SM_90("barrier.cluster.arrive.relaxed;")); }
INTRINSIC void cluster_arrive() { asm volatile(SM_90("barrier.cluster.arrive.release;") ::: "memory"); }
INTRINSIC void cluster_wait() { asm volatile(SM_90("barrier.cluster.wait.acquire;") ::: "memory"); }

// Stores to the same place in the shared memory of the cluster's block number `rank`.
INTRINSIC void cluster_store(float4* place, int rank, float a, float b, float c, float d) {
  uint address = __cvta_generic_to_shared(place);
  asm(SM_90("mapa.shared::cluster.u32 %0, %0, %1;") : "+r"(address) : "r"(rank));
  asm volatile(SM_90("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};")
               :: "r"(address), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}
