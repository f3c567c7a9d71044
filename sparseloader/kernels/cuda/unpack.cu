// Packed rows into canonical CSR arrays: row k of the output is row rows[k]. The format is
// described in kernels/packed.py.
//
// A warp decodes a block of 32 entries, a lane an entry: two loads and a shift for the gap, and
// a prefix sum by shuffles for the rank. The eight warps of a thread block take eight blocks of
// one row in each round, and pass their sums on through shared memory.
//
// Renumbered rows must also be sorted by column, which takes no comparisons. A thread block
// looks after one tile of columns:
//   1. Decode the gaps, mark each column in a bitmap, and count those left of the tile.
//   2. For each word of the bitmap, count the marks before it.
//   3. Decode again, values too. An entry's place is the number of marks before its own.
// A row is about a byte an entry, so the second reading comes from the cache.

#include "numbers.cuh"

typedef unsigned long long uint64;

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// The sum of `x` over this lane and those before it.
__device__ __forceinline__ unsigned running_sum(unsigned x) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const unsigned earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (int(threadIdx.x % WARP) >= step) x += earlier;
  }
  return x;
}

// Prefix sums over all threads, one call after another. Calls alternate between two rows of
// shared memory: a row is written again only after the next call's barrier, so one is enough.
struct Scan {
  unsigned (*sums)[WARPS];
  int turn;

  // Returns `carry` plus the `x` of all earlier threads, and adds every thread's `x` to `carry`.
  __device__ __forceinline__ unsigned operator()(unsigned x, unsigned& carry) {
    const int warp = threadIdx.x / WARP;
    const unsigned in_warp = running_sum(x);
    turn ^= 1;
    if (threadIdx.x % WARP == WARP - 1) sums[turn][warp] = in_warp;
    __syncthreads();
    unsigned before = carry + in_warp - x;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const unsigned sum = sums[turn][w];
      before += w < warp ? sum : 0;
      carry += sum;
    }
    return before;
  }
};

// This lane's field, of those that start at `words`. It reads only words that hold its bits.
__device__ __forceinline__ uint64 field(const unsigned* words, unsigned width) {
  if (!width) return 0;
  const unsigned bit = threadIdx.x % WARP * width;
  const uint64 both = words[bit / 32] | uint64(words[(bit + width - 1) / 32]) << 32;
  return both >> bit % 32 & ~0ull >> (64 - width);
}

// Calls visit(entry, rank, values, value_width) for each entry of a row. All threads take part.
template <typename Visit>
__device__ __forceinline__ void decode(const unsigned* row, unsigned length, Scan& scan,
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

// Index is the element type of `columns` and `indices`, and Word any type of the values' size.
// With `columns` null, ranks are column numbers and the grid has a block for each row. Otherwise
// it has one for each row and tile, `tile_columns` is a multiple of 32, and dynamic shared memory
// is tile_columns / 4 bytes.
template <typename Index, typename Word>
__global__ void __launch_bounds__(THREADS)
unpack(const int64* __restrict__ word_offsets, const unsigned* __restrict__ words,
       const Index* __restrict__ columns, int64 tiles, int64 tile_columns,
       const int64* __restrict__ rows, const int64* __restrict__ indptr,
       Index* __restrict__ indices, Word* __restrict__ data) {
  extern __shared__ Vector vectors[];
  __shared__ unsigned sums[2][WARPS];
  Scan scan{sums, 0};

  const unsigned slot = blockIdx.x / unsigned(tiles);
  const int64 start = indptr[slot];
  const unsigned length = unsigned(indptr[slot + 1] - start);
  if (!length) return;
  const unsigned* const row = words + word_offsets[rows[slot]];
  indices += start;
  data += start;

  if (!columns) {
    const auto copy = [&](unsigned entry, unsigned rank, const unsigned* values, unsigned width) {
      indices[entry] = Index(rank);
      data[entry] = Word(field(values, width) + 1);
    };
    decode(row, length, scan, copy);
    return;
  }

  const unsigned tile_width = unsigned(tile_columns), n_marks = tile_width / 32;
  const unsigned left = blockIdx.x % unsigned(tiles) * tile_width;
  unsigned* const marks = reinterpret_cast<unsigned*>(vectors);
  unsigned* const marks_before = marks + n_marks;

  // The barrier in the first round's scan comes between this and the first mark.
#pragma unroll 2
  for (unsigned m = threadIdx.x; m < n_marks; m += THREADS) marks[m] = 0;
  unsigned to_the_left = 0;
  decode(row, length, scan, [&](unsigned, unsigned rank, const unsigned*, unsigned) {
    const unsigned column = columns[rank], j = column - left;
    to_the_left += column < left;
    if (j < tile_width) atomicOr(marks + j / 32, 1u << j % 32);
  });
  unsigned placed = 0;
  scan(to_the_left, placed);  // and its barrier ends the marking

  // Each thread takes a run of words. An odd length keeps a warp's runs in different banks.
  const unsigned run = (n_marks + THREADS - 1) / THREADS | 1, first = threadIdx.x * run;
  const unsigned last = first + run < n_marks ? first + run : n_marks;
  unsigned in_run = 0;
#pragma unroll 1
  for (unsigned m = first; m < last; ++m) in_run += __popc(marks[m]);
  unsigned before = scan(in_run, placed);
#pragma unroll 1
  for (unsigned m = first; m < last; ++m) {
    marks_before[m] = before;
    before += __popc(marks[m]);
  }

  // Again the first round's barrier comes before the first use.
  decode(row, length, scan, [&](unsigned, unsigned rank, const unsigned* values, unsigned width) {
    const unsigned column = columns[rank], j = column - left;
    if (j >= tile_width) return;
    const unsigned place = marks_before[j / 32] + __popc(marks[j / 32] & ((1u << j % 32) - 1));
    indices[place] = Index(column);
    data[place] = Word(field(values, width) + 1);
  });
}
