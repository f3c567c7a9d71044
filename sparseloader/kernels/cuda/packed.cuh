// Decoding a packed row, whose format is described in kernels/packed.py. It needs numbers.cuh.
//
// A warp decodes a block of 32 entries, a lane an entry: two loads and a shift for the gap, and
// a prefix sum by shuffles for the rank. The eight warps of a thread block take eight blocks of
// one row in each round, and pass their sums on through shared memory.

#include "scan.cuh"

typedef unsigned long long uint64;

// This lane's field, of those that start at `words`. It reads only words that hold its bits.
__device__ __forceinline__ uint64 field(const unsigned* words, unsigned width) {
  if (!width) return 0;
  const unsigned bit = threadIdx.x % WARP * width;
  const uint64 both = words[bit / 32] | uint64(words[(bit + width - 1) / 32]) << 32;
  return both >> bit % 32 & ~0ull >> (64 - width);
}

// Calls visit(entry, rank, values, value_width) for each entry of a row. All threads take part.
template <typename Visit>
__device__ __forceinline__ void decode(const unsigned* row, unsigned length, Scan<unsigned>& scan,
                                       Visit visit) {
  const unsigned warp = threadIdx.x / WARP;
  const unsigned header_words = (length + 2 * WARP - 1) / (2 * WARP);
  const unsigned* round_start = row + header_words;
  unsigned ranks_used = 0;
#pragma unroll 1
  for (unsigned first = 0; first < length; first += THREADS) {
    // Only a row's last block is short, so each block before this warp's takes a word a bit.
    const unsigned* gaps = round_start;
    unsigned widths = 0;
#pragma unroll
    for (unsigned w = 0; w < WARPS; ++w) {
      const unsigned at = first / (2 * WARP) + w / 2;
      const unsigned both = at < header_words ? row[at] >> w % 2 * 16 & 0xFFFFu : 0;
      if (w == warp) gaps = round_start, widths = both;
      if (first + (w + 1) * WARP < length) round_start += (both & 0xFFu) + (both >> 8);
    }
    const unsigned entry = first + threadIdx.x, gap_width = widths & 0xFFu;
    const unsigned gap = entry < length ? unsigned(field(gaps, gap_width)) : 0;
    const unsigned rank = scan(gap + 1, ranks_used) + gap;
    if (entry < length) {
      const unsigned left = length - (first + warp * WARP), count = left < WARP ? left : WARP;
      visit(entry, rank, gaps + (count * gap_width + 31) / 32, widths >> 8);
    }
  }
}
