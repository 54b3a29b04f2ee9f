#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <vector>

namespace machine {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStackBytes = 128 << 10;
constexpr int kNobody = -1, kSeveral = -2;

enum State { kRunning, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  const void* waits_at;
  float sent, received;
  unsigned partner;
};

// Who has used a word of shared memory since the last barrier.
struct Word {
  bool written = false;
  int writer = kNobody, reader = kNobody;
};

alignas(64) char stacks[kMaxThreads][kStackBytes];
Fiber fibers[kMaxThreads];
jmp_buf scheduler;
thread_local std::vector<std::pair<uintptr_t, uintptr_t>> allowed;
std::vector<Word> shared;
const Entry* entry;
void** arguments;
unsigned block, threads, thread;
char fault[200];

void describe(const char* what) { snprintf(fault, sizeof fault, "%s (block %u, thread %u)", what, block, thread); }

[[noreturn]] void fail(const char* what) {
  describe(what);
  fibers[thread].started = false;
  _longjmp(scheduler, 1);
}

void wait(State state, const void* where) {
  fibers[thread].state = state;
  fibers[thread].waits_at = where;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    entry->call(arguments);
    wait(kDone, nullptr);
  }
}

// ucontext only starts a fiber: its switches cost a system call each, which longjmp's do not.
void step() {
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

bool together(unsigned first, unsigned count, const char* otherwise) {
  for (thread = first; thread < first + count; thread++)
    if (fibers[thread].waits_at != fibers[first].waits_at) return describe(otherwise), false;
  return true;
}

// Runs a warp to its next barrier or to its end.
bool run_warp(unsigned first) {
  for (;;) {
    for (thread = first; thread < first + kWarp; thread++)
      if (step(), *fault) return false;
    if (!together(first, kWarp, "a warp diverges at a shuffle or barrier")) return false;
    if (fibers[first].state != kAtShuffle) return true;
    for (unsigned t = first; t < first + kWarp; t++) fibers[t].received = fibers[fibers[t].partner].sent;
  }
}

bool run_threads() {
  do {
    for (unsigned first = 0; first < threads; first += kWarp)
      if (!run_warp(first)) return false;
    if (!together(0, threads, "a block diverges at a barrier")) return false;
    for (Word& word : shared) word.writer = word.reader = kNobody;
  } while (fibers[0].state == kAtBarrier);
  return true;
}

void use_shared(Word& word, bool writes) {
  const int me = thread;
  auto other = [me](int user) { return user != kNobody && user != me; };
  if (other(word.writer) || (writes && other(word.reader))) fail("race on shared memory");
  if (!writes && !word.written) fail("race on shared memory, or a read of what nobody writes");
  if (writes)
    word.written = true, word.writer = me;
  else
    word.reader = other(word.reader) ? kSeveral : me;
}

void access(const char* address, size_t bytes, bool writes) {
  if (address >= stacks[thread] && address < stacks[thread] + kStackBytes) return;
  const uintptr_t at = reinterpret_cast<uintptr_t>(address);
  if (at % bytes) fail("misaligned access");
  if (address >= entry->shared_begin && address < entry->shared_end) {
    for (size_t i = 0; i < bytes; i += 4) use_shared(shared[(address + i - entry->shared_begin) / 4], writes);
    return;
  }
  for (auto [begin, end] : allowed)
    if (at >= begin && at + bytes <= end) return;
  fail(writes ? "write out of bounds" : "read out of bounds");
}

}  // namespace

Index thread_index() { return {thread}; }
Index block_index() { return {block}; }
Index block_size() { return {threads}; }

void barrier() { wait(kAtBarrier, __builtin_return_address(0)); }

float exchange(float value, unsigned with_lane_xor) {
  if (with_lane_xor >= kWarp) fail("a shuffle leaves its warp");
  fibers[thread].sent = value;
  fibers[thread].partner = thread ^ with_lane_xor;
  wait(kAtShuffle, __builtin_return_address(0));
  return fibers[thread].received;
}

void allow(uintptr_t begin, size_t bytes) { allowed.emplace_back(begin, begin + bytes); }
void forbid_all() { allowed.clear(); }

const char* run_block(const Entry& kernel, void** values, unsigned index, unsigned size) {
  if (!size || size > kMaxThreads || size % kWarp) return "a block is not 1 to 32 whole warps";
  if (size > kernel.most_threads) return "a block exceeds the kernel's launch bounds";
  entry = &kernel, arguments = values, block = index, threads = size, *fault = 0;
  shared.assign((kernel.shared_end - kernel.shared_begin) / 4, Word());
  if (run_threads()) return nullptr;
  for (Fiber& fiber : fibers) fiber.started = false;
  return fault;
}

}  // namespace machine

// Kernels are compiled with -fsanitize=thread,bounds and linked to these instead of the sanitizers' runtimes.
extern "C" {
#define HOOKS(bytes)                                                         \
  void __tsan_read##bytes(char* at) { machine::access(at, bytes, false); }   \
  void __tsan_write##bytes(char* at) { machine::access(at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char* at, size_t bytes) { machine::access(at, bytes, false); }
void __tsan_write_range(char* at, size_t bytes) { machine::access(at, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, void*) { machine::fail("array index out of bounds"); }
}
