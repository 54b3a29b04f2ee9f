// A GPU made of fibers: one runs each thread of a cluster of blocks, and every memory access is checked.
// This header is C, as translated kernels are.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef union {
  uint64_t u64, b64;
  int64_t s64;
  uint32_t u32, b32;
  int32_t s32;
  uint16_t u16, b16;
  int16_t s16;
  uint8_t pred;
  float f32;
  _Float16 f16;
} Register;

// Shared array number k starts at (k + 1) * SHARED_SPACING, so an index past its end is in no other.
enum { SHARED_SPACING = 1 << 16, MOST_SHARED_ARRAYS = 8 };

// What a translated module exports for each of its kernels.
typedef struct {
  void (*call)(void** arguments);
  unsigned most_threads;
  unsigned shared_bytes[MOST_SHARED_ARRAYS];
} Entry;

typedef struct {
  unsigned tid, ntid, ctaid, nctaid, cluster_ctarank, cluster_nctarank, clusterid;
} Position;

#ifdef __cplusplus
extern "C" {
#endif
// For kernels. A site is a line of PTX.
extern Position position;
void barrier(int site);
void cluster_arrive(int releases);
void cluster_wait(int site);
uint32_t map_to_rank(uint32_t address, unsigned rank);
uint32_t exchange(int site, uint32_t value, unsigned with_lane_xor);
void* global_memory(int site, uint64_t address, unsigned bytes, int writes);
void* shared_memory(int site, uint32_t address, unsigned bytes, int writes);
void* cluster_memory(int site, uint32_t address, unsigned bytes, int writes);
float approximate(float exact);
uint32_t float16_bits(float), bfloat16_bits(float);
uint32_t fma_f16x2(uint32_t, uint32_t, uint32_t), fma_bf16x2(uint32_t, uint32_t, uint32_t);
#ifdef __cplusplus
}

#include <vector>

namespace machine {

constexpr unsigned kMaxCluster = 8;

struct Access {
  uint64_t block, thread, site, address, bytes, writes;
  uint64_t phase;  // How many barriers and shuffles the thread has passed.
};

// For the driver. What is allowed holds for launches from the calling thread; until then all memory is.
void allow(uintptr_t begin, size_t bytes);
void forbid_all();
void allow_all();
// Returns what went wrong, or null. Accesses to global memory are appended to `trace`, if there is one.
const char* run_cluster(const Entry&, void** arguments, Position, std::vector<Access>* trace);

}  // namespace machine
#endif
