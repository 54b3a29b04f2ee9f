#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdio>

Position position;

namespace machine {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStackBytes = 256 << 10;
constexpr int kNobody = -1, kSeveral = -2;

enum State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  int waits_at;
  uint32_t sent, received;
  unsigned partner, phase;
};

// A word of shared memory, and who has used it since the last barrier.
struct Word {
  bool written = false;
  int writer = kNobody, reader = kNobody;
};

alignas(64) char stacks[kMaxThreads][kStackBytes];
alignas(64) char shared[MOST_SHARED_ARRAYS][SHARED_SPACING];
std::vector<Word> words[MOST_SHARED_ARRAYS];
Fiber fibers[kMaxThreads];
jmp_buf scheduler;
thread_local bool confined;
thread_local std::vector<std::pair<uintptr_t, uintptr_t>> allowed;
const Entry* entry;
void** arguments;
std::vector<Access>* trace;
unsigned& thread = position.tid;
char fault[200];

void describe(const char* what) {
  snprintf(fault, sizeof fault, "%s (block %u, thread %u)", what, position.ctaid, thread);
}

[[noreturn]] void fail(const char* what) {
  describe(what);
  _longjmp(scheduler, 1);
}

void wait(State state, int site) {
  Fiber& fiber = fibers[thread];
  fiber.state = state, fiber.waits_at = site;
  fiber.phase = state == kDone ? 0 : fiber.phase + 1;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    entry->call(arguments);
    wait(kDone, -1);
  }
}

// ucontext only starts a fiber: its switches cost a system call each, which longjmp's do not.
void step() {
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true, fibers[thread].phase = 0;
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
    for (unsigned first = 0; first < position.ntid; first += kWarp)
      if (!run_warp(first)) return false;
    if (!together(0, position.ntid, "a block diverges at a barrier")) return false;
    for (auto& array : words)
      for (Word& word : array) word.writer = word.reader = kNobody;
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

}  // namespace

void allow(uintptr_t begin, size_t bytes) { allowed.emplace_back(begin, begin + bytes); }
void forbid_all() { allowed.clear(), confined = true; }
void allow_all() { allowed.clear(), confined = false; }

const char* run_block(const Entry& kernel, void** values, Position where, std::vector<Access>* accesses) {
  if (!where.ntid || where.ntid > kMaxThreads || where.ntid % kWarp) return "a block is not 1 to 32 whole warps";
  if (where.ntid > kernel.most_threads) return "a block exceeds the kernel's launch bounds";
  entry = &kernel, arguments = values, position = where, trace = accesses, *fault = 0;
  for (int i = 0; i < MOST_SHARED_ARRAYS; i++) words[i].assign(kernel.shared_bytes[i] / 4, Word());
  if (run_threads()) return nullptr;
  for (Fiber& fiber : fibers) fiber.started = false;
  return fault;
}

}  // namespace machine

using namespace machine;

void barrier(int site) { wait(kAtBarrier, site); }

uint32_t exchange(int site, uint32_t value, unsigned with_lane_xor) {
  if (with_lane_xor >= kWarp) fail("a shuffle leaves its warp");
  fibers[thread].sent = value;
  fibers[thread].partner = thread ^ with_lane_xor;
  wait(kAtShuffle, site);
  return fibers[thread].received;
}

void* global_memory(int site, uint64_t at, unsigned bytes, int writes) {
  if (at % bytes) fail("misaligned access");
  bool inside = !confined;
  for (auto [begin, end] : allowed) inside |= at >= begin && at + bytes <= end;
  if (!inside) fail(writes ? "write out of bounds" : "read out of bounds");
  if (trace) trace->push_back({position.ctaid, thread, uint64_t(site), at, bytes, uint64_t(writes), fibers[thread].phase});
  return reinterpret_cast<void*>(at);
}

void* shared_memory(int, uint32_t at, unsigned bytes, int writes) {
  const unsigned array = at / SHARED_SPACING - 1, offset = at % SHARED_SPACING;
  if (at % bytes) fail("misaligned access");
  // NVRTC rounds a load of three words up to four.
  if (array >= MOST_SHARED_ARRAYS || offset + (writes ? bytes : bytes * 3 / 4) > entry->shared_bytes[array])
    fail("shared access out of bounds");
  for (unsigned i = offset; i < offset + bytes && i < entry->shared_bytes[array]; i += 4) use_shared(words[array][i / 4], writes);
  return shared[array] + offset;
}

// One ulp off and flushed to zero, as a GPU's approximations may be.
float approximate(float exact) { return std::fabs(exact) < 0x1p-126f ? 0.f : exact * (1 - 0x1p-24f); }

uint32_t float16_bits(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

uint32_t bfloat16_bits(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
