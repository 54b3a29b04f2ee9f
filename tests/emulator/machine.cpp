#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "machine.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

Position position;

namespace machine {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStackBytes = 256 << 10;
constexpr int kNobody = -1, kSeveral = -2;
constexpr unsigned kRankShift = 24;  // An address in another block's shared memory has its rank, plus one, up here.

enum State { kAtShuffle, kAtBarrier, kAtClusterWait, kDone };

struct Fiber {
  jmp_buf resume;
  bool started;
  State state;
  int waits_at;
  uint32_t sent, received;
  unsigned partner, phase;
  unsigned arrivals;  // At the cluster's barrier.
  bool released;      // By its last arrival.
};

// Who used a word, and how many of its block's barriers and of the cluster's it had come to by then.
struct Use {
  int rank = kNobody, thread = kNobody;
  unsigned barriers = 0, arrivals = 0;
};

struct Word {
  Use write, read;
};

struct Block {
  alignas(64) char shared[MOST_SHARED_ARRAYS][SHARED_SPACING];
  std::vector<Word> words[MOST_SHARED_ARRAYS];
  Fiber fibers[kMaxThreads];
  unsigned barriers;
  unsigned waits;  // How many of the cluster's barriers it has passed.
  bool done;
};

char* const stacks = static_cast<char*>(mmap(nullptr, size_t(kMaxCluster) * kMaxThreads * kStackBytes,
                                             PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Block blocks[kMaxCluster];
Block* block;
Fiber* fibers;
unsigned acquired;  // What a thread did before that many arrivals is visible to the whole cluster.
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
  context.uc_stack = {stacks + (size_t(position.cluster_ctarank) * kMaxThreads + thread) * kStackBytes, 0, kStackBytes};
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

void enter(unsigned rank) {
  block = &blocks[rank], fibers = block->fibers;
  position.cluster_ctarank = rank, position.ctaid = position.clusterid * position.cluster_nctarank + rank;
}

// Runs a block until it waits for its cluster, or ends.
bool run_block() {
  for (;; block->barriers++) {
    for (unsigned first = 0; first < position.ntid; first += kWarp)
      if (!run_warp(first)) return false;
    if (!together(0, position.ntid, "a block diverges at a barrier")) return false;
    if (fibers[0].state != kAtBarrier) return true;
  }
}

bool is_remote_and_recent(const Use& use) {
  return use.rank != kNobody && use.rank != int(position.cluster_ctarank) && use.arrivals >= acquired;
}

// A block's shared memory goes when it ends, which only a barrier keeps from happening earlier.
bool end_block() {
  block->done = true;
  for (auto& array : block->words)
    for (Word& word : array)
      if (is_remote_and_recent(word.write) || is_remote_and_recent(word.read))
        return describe("a block may end while another uses its shared memory"), false;
  return true;
}

// Each block runs as far as it can before the next starts, which is the most that they could drift apart.
bool run_blocks() {
  for (;;) {
    unsigned waiting = 0;
    bool released = true;
    for (unsigned rank = 0; rank < position.cluster_nctarank; rank++) {
      if (enter(rank), !run_block()) return false;
      if (fibers[0].state == kAtClusterWait) waiting++;
      else if (!end_block()) return false;
      for (unsigned t = 0; t < position.ntid; t++) released &= fibers[t].released;
    }
    if (!waiting) return true;
    if (waiting < position.cluster_nctarank) return describe("a cluster diverges at a barrier"), false;
    for (unsigned rank = 0; rank < position.cluster_nctarank; rank++) blocks[rank].waits++;
    if (released) acquired = blocks[0].waits;
  }
}

bool is_earlier(const Use& use) {
  if (use.rank == kNobody || use.arrivals < acquired) return true;
  return use.rank == int(position.cluster_ctarank) && (use.thread == int(thread) || use.barriers < block->barriers);
}

void use_shared(Word& word, bool writes) {
  if (!is_earlier(word.write) || (writes && !is_earlier(word.read))) fail("race on shared memory");
  if (!writes && word.write.rank == kNobody) fail("race on shared memory, or a read of what nobody writes");
  Use use = {int(position.cluster_ctarank), int(thread), block->barriers, fibers[thread].arrivals};
  if (!writes && !is_earlier(word.read)) {
    use.thread = kSeveral, use.arrivals = std::max(use.arrivals, word.read.arrivals);
    if (word.read.rank != use.rank) use.rank = kSeveral;
  }
  (writes ? word.write : word.read) = use;
}

void* memory_of(Block& owner, uint32_t at, unsigned bytes, bool writes) {
  const unsigned array = at / SHARED_SPACING - 1, offset = at % SHARED_SPACING;
  if (at % bytes) fail("misaligned access");
  // NVRTC rounds a load of three words up to four.
  if (array >= MOST_SHARED_ARRAYS || offset + (writes ? bytes : bytes * 3 / 4) > entry->shared_bytes[array])
    fail("shared access out of bounds");
  for (unsigned i = offset; i < offset + bytes && i < entry->shared_bytes[array]; i += 4)
    use_shared(owner.words[array][i / 4], writes);
  return owner.shared[array] + offset;
}

template <class Widen, class Narrow>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c, Widen widen, Narrow narrow) {
  auto half = [&](int shift) { return narrow(fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift))) << shift; };
  return half(0) | half(16);
}

}  // namespace

void allow(uintptr_t begin, size_t bytes) { allowed.emplace_back(begin, begin + bytes); }
void forbid_all() { allowed.clear(), confined = true; }
void allow_all() { allowed.clear(), confined = false; }

const char* run_cluster(const Entry& kernel, void** values, Position where, std::vector<Access>* accesses) {
  if (!where.ntid || where.ntid > kMaxThreads || where.ntid % kWarp) return "a block is not 1 to 32 whole warps";
  if (where.ntid > kernel.most_threads) return "a block exceeds the kernel's launch bounds";
  entry = &kernel, arguments = values, position = where, trace = accesses, *fault = 0;
  acquired = 0;
  for (Block* each = blocks; each < blocks + where.cluster_nctarank; each++) {
    each->barriers = each->waits = 0, each->done = false;
    for (int i = 0; i < MOST_SHARED_ARRAYS; i++) each->words[i].assign(kernel.shared_bytes[i] / 4, Word());
    for (unsigned t = 0; t < where.ntid; t++) each->fibers[t].arrivals = 0;
  }
  if (run_blocks()) return nullptr;
  for (Block& each : blocks)
    for (Fiber& fiber : each.fibers) fiber.started = false;
  return fault;
}

}  // namespace machine

using namespace machine;

void barrier(int site) { wait(kAtBarrier, site); }

void cluster_arrive(int releases) {
  if (fibers[thread].arrivals++ != block->waits) fail("a thread arrives twice at a cluster's barrier");
  fibers[thread].released = releases;
}

void cluster_wait(int site) {
  if (fibers[thread].arrivals == block->waits) fail("a thread waits at a cluster's barrier without arriving");
  wait(kAtClusterWait, site);
}

uint32_t map_to_rank(uint32_t address, unsigned rank) {
  if (rank >= position.cluster_nctarank) fail("no such block in the cluster");
  return address % (1u << kRankShift) | (rank + 1) << kRankShift;
}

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

void* shared_memory(int, uint32_t at, unsigned bytes, int writes) { return memory_of(*block, at, bytes, writes); }

void* cluster_memory(int, uint32_t at, unsigned bytes, int writes) {
  Block& owner = at >> kRankShift ? blocks[(at >> kRankShift) - 1] : *block;
  if (&owner != block && !block->waits) fail("the shared memory of a block that may not have started");
  if (owner.done) fail("a block may end while another uses its shared memory");
  return memory_of(owner, at % (1u << kRankShift), bytes, writes);
}

// One ulp off and flushed to zero, as a GPU's approximations may be.
float approximate(float exact) { return std::fabs(exact) < 0x1p-126f ? 0.f : exact * (1 - 0x1p-24f); }

uint32_t float16_bits(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

uint32_t bfloat16_bits(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounding to float32 first changes no sum and no product, which is all that kernels use these for.
uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  return fma_pairs(a, b, c, [](uint16_t bits) { return float(__builtin_bit_cast(_Float16, bits)); }, float16_bits);
}

uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  return fma_pairs(a, b, c, [](uint32_t bits) { return __builtin_bit_cast(float, bits << 16); }, bfloat16_bits);
}
