// Packed rows into canonical CSR arrays: row k of the output is row rows[k]. packed.cuh
// decodes them.
//
// Renumbered rows must also be sorted by column, which takes no comparisons. A thread block
// looks after one tile of columns:
//   1. Decode the gaps, mark each column in a bitmap, and count those left of the tile.
//   2. For each word of the bitmap, count the marks before it.
//   3. Decode again, values too. An entry's place is the number of marks before its own.
// A row is about a byte an entry, so the second reading comes from the cache.

#include "numbers.cuh"
#include "packed.cuh"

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
  Scan<unsigned> scan{sums, 0};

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
