// A GPU made of fibers: one runs each thread of a block, and every memory access is checked.
#pragma once
#include <cstddef>
#include <cstdint>

namespace machine {

struct Index {
  unsigned x;
};

// What a kernel library exports for each of its kernels.
struct Entry {
  void (*call)(void** arguments);
  unsigned most_threads;
  char *shared_begin, *shared_end;
};

// For kernels.
Index thread_index();
Index block_index();
Index block_size();
void barrier();
float exchange(float value, unsigned with_lane_xor);

// For the driver. What is allowed holds for launches from the calling thread.
void allow(uintptr_t begin, size_t bytes);
void forbid_all();
// Returns what went wrong, or null.
const char* run_block(const Entry& entry, void** arguments, unsigned block, unsigned threads);

}  // namespace machine
