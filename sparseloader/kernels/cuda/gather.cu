// out[k, :] = y[rows[k], :], dense, in one pass over the output.
//
// One block makes one tile of one row, at most 16 KB, in shared memory:
//   1. Warps 0 and 1 narrow down where the tile starts and ends in the row's sorted indices,
//      while the other warps fill the tile with what a zero becomes.
//   2. All threads transform the entries in that range and scatter them into the tile.
//   3. All threads write the tile out in 16-byte stores.
// Global memory so sees each output byte written once and each entry read about once. Filling
// the output and scattering into it there would fetch and write the touched sectors again.
//
// The tile sits in shared memory as far past a 16-byte boundary as its destination does. Rows
// of any width then need no padding, only a few single stores at each end.

#include "form.cuh"
#include "tile.cuh"

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int SEARCHERS = 2 * WARP;
// A search stops this close to its target. The scatter checks each column anyway, and reading
// a few entries too many is cheaper than another round trip to memory.
constexpr int SEARCH_SLACK = 64;

// A 32-way search by one whole warp. With p the place of the first index at or past `column`,
// it returns a bound within SEARCH_SLACK of p: at or above p if `above`, else at or below.
template <typename Index>
__device__ __forceinline__ int bound(const Index* indices, int length, int column, bool above) {
  const int lane = threadIdx.x % WARP;
  int low = 0, high = length;
  while (high - low > SEARCH_SLACK) {
    const int step = (high - low - 1) / WARP + 1;
    const int64 probe = low + int64(lane + 1) * step - 1;  // the last entry of this lane's share
    const bool before = probe < high && int(indices[probe]) < column;
    low += __popc(__ballot_sync(0xFFFFFFFFu, before)) * step;
    if (high - low > step) high = low + step;
  }
  return above ? high : low;
}

// `fill` may be null. Index, Value and Out are the element types of `indices`, `data` and `out`.
// Dynamic shared memory: tile_columns * sizeof(Out) + 16 bytes, rounded up to a multiple of 16.
// Left alone, the compiler would rather spill doubles than use more than 32 registers. Asking for
// four blocks a multiprocessor lets it use 64, and 0 asks for nothing.
template <typename Index, typename Value, typename Out, typename Real>
__global__ void __launch_bounds__(THREADS, sizeof(Real) == 8 ? 4 : 0)
gather(const int64* __restrict__ indptr, const Index* __restrict__ indices,
       const Value* __restrict__ data, int64 flags, const Real* __restrict__ row_factor,
       const Real* __restrict__ column_factor, const Real* __restrict__ row_scale,
       const Affine<Real>* __restrict__ affine, const Out* __restrict__ fill, int64 n_rows,
       int64 n_columns, int64 tile_columns, const int64* __restrict__ rows,
       Out* __restrict__ out) {
  extern __shared__ Vector vectors[];
  __shared__ int range[2];
  constexpr int PER_VECTOR = sizeof(Vector) / sizeof(Out);
  const int thread = threadIdx.x;

  const unsigned tiles = unsigned(n_columns - 1) / unsigned(tile_columns) + 1;
  const int64 slot = blockIdx.x / tiles;
  const int left = blockIdx.x % tiles * unsigned(tile_columns);
  const int width = int(n_columns - left < tile_columns ? n_columns - left : tile_columns);
  Out* const target = out + slot * n_columns + left;
  const int shift = (unsigned long long)target % sizeof(Vector) / sizeof(Out);
  Out* const tile = reinterpret_cast<Out*>(vectors) + shift;

  int64 row = rows[slot];
  if (row < 0) row += n_rows;
  const bool valid = 0 <= row && row < n_rows;  // any other row comes out as zeros
  const int64 first = valid ? indptr[row] : 0;
  indices += first;
  data += first;

  if (thread < SEARCHERS) {
    const int length = valid ? int(indptr[row + 1] - first) : 0;
    const bool is_end = thread >= WARP;
    const int column = is_end ? left + width : left;
    const int place = column == 0           ? 0
                      : column == n_columns ? length
                                            : bound(indices, length, column, is_end);
    if (thread % WARP == 0) range[is_end] = place;
  } else if (fill && valid) {
#pragma unroll 2
    for (int j = thread - SEARCHERS; j < width; j += THREADS - SEARCHERS) tile[j] = fill[left + j];
  } else {
    const int n_vectors = (shift + width - 1) / PER_VECTOR + 1;
#pragma unroll 2
    for (int v = thread - SEARCHERS; v < n_vectors; v += THREADS - SEARCHERS) vectors[v] = Vector{};
  }
  const RowForm<Real> form(flags, row_factor, column_factor, row_scale, affine, valid ? row : -1);
  __syncthreads();

  const auto scatter = [&](int column, Value value) {
    if (unsigned(column - left) < unsigned(width))
      tile[column - left] = form.template apply<Out>(column, value);
  };
  // A thread asks for two whole entries before it looks at either: one trip to memory, not four.
  // The loads are conditional, or the compiler would put each value's behind its column's check.
  const unsigned end = range[1];
#pragma unroll 1
  for (unsigned base = range[0]; base < end; base += 2 * THREADS) {
    const unsigned one = base + thread, other = one + THREADS;
    int columns[2] = {-1, -1};
    Value values[2] = {};
    if (one < end) columns[0] = indices[one], values[0] = data[one];
    if (other < end) columns[1] = indices[other], values[1] = data[other];
    scatter(columns[0], values[0]);
    scatter(columns[1], values[1]);
  }
  __syncthreads();

  write_tile<THREADS>(target, vectors, shift, width);
}
