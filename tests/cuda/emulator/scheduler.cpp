// Runs a grid one block at a time. Each thread is a fiber that runs until it has to wait.
//
// This file is never instrumented, and it tells ThreadSanitizer of no ordering but CUDA's own:
// barriers order memory, while shuffles, ballots and the turns that fibers take do not.

#include "scheduler.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" {  // null unless ThreadSanitizer is linked in
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_VARIABLES = 64;
constexpr long STACK_BYTES = 64 << 10, MAX_SHARED_BYTES = 48 << 10;
constexpr unsigned long long POISON = 0xCDCDCDCDCDCDCDCDull;
constexpr unsigned TSAN_NO_SYNC = 1;

enum State { READY, AT_BLOCK, AT_WARP, DONE };

struct Fiber {
  void* registers[5];
  bool started;
  State state;
  int site, source;
  unsigned mask, block_syncs, warp_syncs;
  unsigned long long value;
  Exchange result;
};

Fiber scheduler, fibers[MAX_THREADS];
int n_threads, n_variables;
void **current_parameters, *shared, *variables[MAX_VARIABLES];
long shared_left;
const char* fault;
// Addresses for ThreadSanitizer to hang clocks on. Barriers alternate between two, since a
// thread may reach the next barrier before another has woken from this one.
long block_start, block_end, block_clocks[2], warp_clocks[MAX_THREADS / WARP][2];

void release(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

void acquire(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}

void poison(void* address, unsigned long size) {  // not memset, which sanitizers intercept
  for (unsigned long k = 0; k < size; ++k) static_cast<volatile char*>(address)[k] = char(POISON);
}

void thread_main();

// Only a fiber's first entry goes through ucontext, whose every switch is a system call.
__attribute__((noinline)) void resume(Fiber& fiber) {
  if (fiber.started || &fiber == &scheduler) __builtin_longjmp(fiber.registers, 1);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = STACK_BYTES;
  context.uc_stack.ss_sp =
      mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

__attribute__((noinline)) void pass(Fiber& from, Fiber& to) {
  if (__tsan_switch_to_fiber) {
    static void *const host = __tsan_get_current_fiber(), *threads[MAX_THREADS];
    void*& thread = threads[threadIdx.x];
    if (!thread) thread = __tsan_create_fiber(0);
    __tsan_switch_to_fiber(&to == &scheduler ? host : thread, TSAN_NO_SYNC);
  }
  if (!__builtin_setjmp(from.registers)) resume(to);
}

void wait(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  pass(self, scheduler);
}

void thread_main() {
  for (;;) {
    acquire(&block_start);
    run_thread(current_parameters);
    release(&block_end);
    wait(DONE);
  }
}

// Wakes the lanes that wait with `thread`, if all that its mask names have arrived or exited.
bool complete_warp(int thread) {
  Fiber* const lanes = fibers + thread / WARP * WARP;
  const unsigned mask = fibers[thread].mask;
  unsigned present = 0, ballot = 0;
  for (int lane = 0; lane < WARP; ++lane) {
    if (!(mask >> lane & 1) || lanes[lane].state == DONE) continue;
    if (lanes[lane].state != AT_WARP || lanes[lane].mask != mask) return false;
    present |= 1u << lane;
    ballot |= unsigned(lanes[lane].value != 0) << lane;
  }
  for (int lane = 0; lane < WARP; ++lane) {
    if (!(present >> lane & 1)) continue;
    const int source = lanes[lane].source;
    lanes[lane].result = {present >> source & 1 ? lanes[source].value : POISON, ballot};
    lanes[lane].state = READY;
  }
  return true;
}

// With no thread able to run, wakes those whose wait is over. False once all have exited.
bool wake() {
  bool woke = false, stuck = false;
  for (int t = 0; t < n_threads; ++t) {
    if (fibers[t].state == AT_WARP) (complete_warp(t) ? woke : stuck) = true;
  }
  if (woke) return true;
  if (stuck) fault = "deadlock: a warp function waits for a lane that never calls it";
  int site = -1;
  for (int t = 0; t < n_threads; ++t) {
    if (fibers[t].state == DONE) continue;
    if (!fault && site >= 0 && fibers[t].site != site) fault = "threads wait at different barriers";
    site = fibers[t].site;
    fibers[t].state = READY;  // also after a fault, so that every fiber ends where it began
    woke = true;
  }
  return woke;
}

void arrange(unsigned* items, unsigned count, long long order, unsigned long long& random) {
  for (unsigned k = 0; k < count; ++k) items[k] = order == 1 ? count - 1 - k : k;
  for (unsigned k = count; order > 1 && k > 1; --k) {
    random = random * 6364136223846793005ull + 1442695040888963407ull;
    const unsigned other = (random >> 33) % k, item = items[other];
    items[other] = items[k - 1];
    items[k - 1] = item;
  }
}

void run_block(long shared_bytes, long long order, unsigned long long& random) {
  poison(shared, shared_bytes);
  n_variables = 0;
  shared_left = MAX_SHARED_BYTES - shared_bytes;
  for (int t = 0; t < MAX_THREADS; ++t) {
    fibers[t].state = t < n_threads ? READY : DONE;
    fibers[t].block_syncs = fibers[t].warp_syncs = 0;
  }
  release(&block_start);
  do {
    unsigned threads[MAX_THREADS];
    arrange(threads, n_threads, order, random);
    for (int k = 0; k < n_threads; ++k) {
      threadIdx.x = threads[k];
      if (fibers[threadIdx.x].state == READY) pass(scheduler, fibers[threadIdx.x]);
    }
  } while (wake());
  acquire(&block_end);
}

// CuPy compiles with -ftz=true. x86 can do likewise, though to doubles too, which is stricter.
struct FlushDenormals {
#ifdef __x86_64__
  const unsigned before = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

}  // namespace

void sync_block(int site) {
  Fiber& self = fibers[threadIdx.x];
  long* const clock = &block_clocks[self.block_syncs++ % 2];
  self.site = site;
  release(clock);
  wait(AT_BLOCK);
  acquire(clock);
}

void sync_warp(unsigned mask) {
  long* const clock = &warp_clocks[threadIdx.x / WARP][fibers[threadIdx.x].warp_syncs++ % 2];
  release(clock);
  exchange(mask, 0, 0);
  acquire(clock);
}

Exchange exchange(unsigned mask, unsigned long long value, int source) {
  Fiber& self = fibers[threadIdx.x];
  const unsigned own = 1u << threadIdx.x % WARP;
  if (!(mask & own)) fault = "a lane called a warp function whose mask leaves it out";
  self.mask = mask | own;
  self.value = value;
  self.source = source;
  wait(AT_WARP);
  return self.result;
}

void* dynamic_shared() { return shared; }

void declare_shared(void* address, unsigned long size) {
  for (int k = 0; k < n_variables; ++k) {
    if (variables[k] == address) return;
  }
  if (n_variables == MAX_VARIABLES) abort();
  variables[n_variables++] = address;
  if ((shared_left -= size) < 0) fault = "more than 48 KB of shared memory";
  poison(address, size);
}

}  // namespace emulator

const char* launch(long long blocks, long long threads, long long shared_bytes, long long order,
                   void** parameters) {
  using namespace emulator;
  if (blocks < 1 || blocks >> 31) return "the grid is empty or too large";
  if (threads < 1 || threads > MAX_THREADS) return "the block is empty or too large";
  if (shared_bytes > MAX_SHARED_BYTES) return "more than 48 KB of shared memory";
  gridDim = {unsigned(blocks), 1, 1};
  blockDim = {unsigned(threads), 1, 1};
  n_threads = threads;
  current_parameters = parameters;
  fault = nullptr;

  [[maybe_unused]] const FlushDenormals flush;
  unsigned long long random = order;
  unsigned* const sequence = static_cast<unsigned*>(malloc(blocks * sizeof(unsigned)));
  arrange(sequence, blocks, order, random);
  shared = malloc(shared_bytes);  // of the exact size, so that AddressSanitizer knows its end
  for (long long k = 0; k < blocks && !fault; ++k) {
    blockIdx.x = sequence[k];
    run_block(shared_bytes, order, random);
  }
  free(shared);
  free(sequence);
  return fault;
}
