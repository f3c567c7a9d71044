// What a kernel needs from the scheduler, which runs each CUDA thread of a block as a fiber.
#pragma once

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Exchange {
  unsigned long long value;  // what lane `source` gave
  unsigned ballot;           // the lanes that gave something other than zero
};

// `site` tells one call in the source from another.
void sync_block(int site);
void sync_warp(unsigned mask);
Exchange exchange(unsigned mask, unsigned long long value, int source);

void* dynamic_shared();
// Poisons a static shared variable, the first time that a block comes to it.
void declare_shared(void* address, unsigned long size);

// Defined with the kernel.
void run_thread(void** parameters);

}  // namespace emulator

extern "C" {
// One letter for each of the kernel's parameters: 'p' for a pointer, 'i' for a long long.
const char* signature();
// `order` is 0 for forward, 1 for reverse, else the seed of a shuffle. Returns a fault, or null.
const char* launch(long long blocks, long long threads, long long shared_bytes, long long order,
                   void** parameters);
}
