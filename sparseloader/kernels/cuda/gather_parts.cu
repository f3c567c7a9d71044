// out[k, :] = y[rows[k], :], dense, from parts: each entry goes to map[stored column].
//
// A map leaves a row's entries in no order, so a tile can't search for its own, and reading the
// row again for each tile would mean decoding and mapping it again. So one block makes a whole
// row, or one band of a very wide one:
//   1. Read, map and transform the row's entries once, into shared memory.
//   2. For each tile: fill it with what a zero becomes, scatter into it those entries that belong
//      there, and write it out in 16-byte stores.
//   3. If the row has more entries than shared memory holds, scatter the others into the output.
// Nothing is sorted, and as in gather.cu each output byte is written about once.

#include "form.cuh"
#include "parts.cuh"
#include "tile.cuh"

// No two stored columns have the same column, and no column is repeated. `fill` may be null.
// The grid has `bands` blocks for each row, and `band_columns` is a multiple of `tile_columns`,
// which makes whole vectors. Dynamic shared memory: a tile and one more vector, then `room`
// elements of Out and of Index. `room` is a multiple of 8.
template <typename Index, typename Value, typename Out, typename Real>
__global__ void __launch_bounds__(THREADS, 3)
gather_parts(const Source* __restrict__ table, const Run* __restrict__ runs, int64 n_runs,
             const Index* __restrict__ maps, const int64* __restrict__ chosen, int64 flags,
             const Real* __restrict__ row_factor, const Real* __restrict__ column_factor,
             const Real* __restrict__ row_scale, const Affine<Real>* __restrict__ affine,
             const Out* __restrict__ fill, int64 n_rows, int64 n_columns, int64 tile_columns,
             int64 bands, int64 band_columns, int64 room, const int64* __restrict__ rows,
             Out* __restrict__ out) {
  extern __shared__ Vector vectors[];
  __shared__ unsigned sums[2][WARPS];
  constexpr int PER_VECTOR = sizeof(Vector) / sizeof(Out);
  Scan<unsigned> scan{sums, 0};
  const int thread = threadIdx.x;

  const int64 slot = blockIdx.x / unsigned(bands);
  const unsigned band_left = blockIdx.x % unsigned(bands) * unsigned(band_columns);
  const unsigned band_width = unsigned(min(n_columns - band_left, band_columns));
  Out* const target = out + slot * n_columns;
  const int shift = (unsigned long long)target % sizeof(Vector) / sizeof(Out);
  Out* const tile = reinterpret_cast<Out*>(vectors) + shift;
  Out* const cells = reinterpret_cast<Out*>(vectors) + tile_columns + PER_VECTOR;
  Index* const columns = reinterpret_cast<Index*>(cells + room);

  int64 row = rows[slot];
  if (row < 0) row += n_rows;
  if (row < 0 || row >= n_rows) {  // it comes out as zeros
    for (unsigned j = thread; j < band_width; j += THREADS) target[band_left + j] = Out{};
    return;
  }
  const PartRow<Index> entries(table, runs, n_runs, maps, chosen, row);
  const RowForm<Real> form(flags, row_factor, column_factor, row_scale, affine, row);
  const unsigned n_held = min(entries.length, unsigned(room));

  entries.template each<Value>(n_held, scan, [&](unsigned entry, unsigned column, Value value) {
    columns[entry] = Index(column);
    if (column - band_left < band_width) cells[entry] = form.template apply<Out>(column, value);
  });

#pragma unroll 1
  for (unsigned done = 0; done < band_width; done += unsigned(tile_columns)) {
    const unsigned left = band_left + done;
    const int width = int(min(band_width - done, unsigned(tile_columns)));
    if (fill) {
#pragma unroll 2
      for (int j = thread; j < width; j += THREADS) tile[j] = fill[left + j];
    } else {
      const int n_vectors = (shift + width - 1) / PER_VECTOR + 1;
#pragma unroll 2
      for (int v = thread; v < n_vectors; v += THREADS) vectors[v] = Vector{};
    }
    __syncthreads();
#pragma unroll 2
    for (unsigned entry = thread; entry < n_held; entry += THREADS) {
      const unsigned j = unsigned(columns[entry]) - left;
      if (j < unsigned(width)) tile[j] = cells[entry];
    }
    __syncthreads();
    write_tile<THREADS>(target + left, vectors, shift, width);
    __syncthreads();
  }

  if (entries.length == n_held) return;
  const auto scatter = [&](unsigned entry, unsigned column, Value value) {
    if (entry >= n_held && column - band_left < band_width)
      target[column] = form.template apply<Out>(column, value);
  };
  entries.template each<Value>(entries.length, scan, scatter);
}
