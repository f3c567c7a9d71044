// Four sums over the stored entries of each row or column, in double: of y - center, of its
// square, of y != 0 and of 1. The output is [4, rows or columns], and `center` may be null.
//
// Rows: a warp reads a row, each lane with sums of its own, and shuffles add those up.
//
// Columns: a warp owns a tile of 256 columns in shared memory, and goes through one part of the
// rows in order:
//   1. Each lane finds where the tile starts and ends in a row of its own, by binary search.
//   2. The warp adds those 32 rows to the tile, one after another. A row has each column at most
//      once, so no two lanes meet, and nothing is atomic.
// Each part writes a table of its own, and the launcher adds the tables. So the order of every sum
// is fixed, and a fitted view is the same in each run.
//
// Every tile searches every row. Where rows are so short and the matrix so wide that nearly all
// searches would find nothing, `scatter_moments` adds entries to one table by atomics instead.

#include "form.cuh"

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
// At 24 bytes a column, a block's tiles take all of its 48 KB.
constexpr int TILE = 256;

__device__ __forceinline__ int64 warp_number() {
  return int64(blockIdx.x) * WARPS + threadIdx.x / WARP;
}

template <typename T>
__device__ __forceinline__ T warp_sum(T x) {
#pragma unroll
  for (int step = WARP / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// The place of the first index at or past `column`, from `low` to `high`.
template <typename Index>
__device__ __forceinline__ int64 lower_bound(const Index* indices, int64 low, int64 high,
                                             int64 column) {
  while (low < high) {
    const int64 middle = low + (high - low) / 2;
    if (indices[middle] < column) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Asking for four blocks a multiprocessor lets the compiler use 64 registers, and spill none.
template <typename Index, typename Value>
__global__ void __launch_bounds__(THREADS, 4)
row_moments(const int64* __restrict__ indptr, const Index* __restrict__ indices,
            const Value* __restrict__ data, int64 flags, const double* __restrict__ row_factor,
            const double* __restrict__ column_factor, const double* __restrict__ row_scale,
            const Affine<double>* __restrict__ affine, const double* __restrict__ center,
            double* __restrict__ out, int64 n_rows) {
  const int lane = threadIdx.x % WARP;
  for (int64 row = warp_number(); row < n_rows; row += int64(gridDim.x) * WARPS) {
    const RowForm<double> form(flags, row_factor, column_factor, row_scale, affine, row);
    const int64 first = indptr[row], end = indptr[row + 1];
    const double middle = center ? center[row] : 0;
    double total = 0, squares = 0;
    unsigned nonzero = 0;
#pragma unroll 2
    for (int64 entry = first + lane; entry < end; entry += WARP) {
      const double y = form.apply<double>(indices[entry], data[entry]);
      total += y - middle;
      squares += (y - middle) * (y - middle);
      nonzero += y != 0;
    }
    total = warp_sum(total), squares = warp_sum(squares), nonzero = warp_sum(nonzero);
    if (lane == 0) {
      out[row] = total;
      out[n_rows + row] = squares;
      out[2 * n_rows + row] = nonzero;
      out[3 * n_rows + row] = double(end - first);
    }
  }
}

// `out` is [n_parts, 4, n_columns]. The grid has a warp for each tile of each part.
template <typename Index, typename Value>
__global__ void __launch_bounds__(THREADS, 4)
column_moments(const int64* __restrict__ indptr, const Index* __restrict__ indices,
               const Value* __restrict__ data, int64 flags, const double* __restrict__ row_factor,
               const double* __restrict__ column_factor, const double* __restrict__ row_scale,
               const Affine<double>* __restrict__ affine, const double* __restrict__ center,
               double* __restrict__ out, int64 n_rows, int64 n_columns, int64 part_rows) {
  __shared__ double totals[WARPS][TILE], squares[WARPS][TILE];
  __shared__ unsigned nonzero[WARPS][TILE], counts[WARPS][TILE];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const unsigned tiles = unsigned(n_columns - 1) / TILE + 1;
  const unsigned part = unsigned(warp_number()) / tiles;
  const int left = unsigned(warp_number()) % tiles * TILE;
  const int64 first_row = part * part_rows, end_row = min(first_row + part_rows, n_rows);
  if (first_row >= n_rows) return;

  for (int j = lane; j < TILE; j += WARP)
    totals[warp][j] = squares[warp][j] = nonzero[warp][j] = counts[warp][j] = 0;

  for (int64 base = first_row; base < end_row; base += WARP) {
    int64 start = 0;
    int length = 0;
    if (base + lane < end_row) {
      const int64 end = indptr[base + lane + 1];
      start = lower_bound(indices, indptr[base + lane], end, left);
      length = int(lower_bound(indices, start, min(start + TILE, end), int64(left) + TILE) - start);
    }
    for (unsigned found = __ballot_sync(ALL_LANES, length); found; found &= found - 1) {
      const int owner = __ffs(found) - 1;
      const int64 first = __shfl_sync(ALL_LANES, start, owner);
      const int count = __shfl_sync(ALL_LANES, length, owner);
      const RowForm<double> form(flags, row_factor, column_factor, row_scale, affine, base + owner);
      __syncwarp();
#pragma unroll 1
      for (int k = lane; k < count; k += WARP) {
        const int column = indices[first + k], j = column - left;
        const double y = form.apply<double>(column, data[first + k]);
        const double shifted = center ? y - center[column] : y;
        totals[warp][j] += shifted;
        squares[warp][j] += shifted * shifted;
        nonzero[warp][j] += y != 0;
        counts[warp][j] += 1;
      }
    }
  }
  __syncwarp();

  out += 4 * n_columns * part + left;
  for (int j = lane; j < TILE && j < n_columns - left; j += WARP) {
    out[j] = totals[warp][j];
    out[n_columns + j] = squares[warp][j];
    out[2 * n_columns + j] = nonzero[warp][j];
    out[3 * n_columns + j] = counts[warp][j];
  }
}

// Adds to `out`, in no fixed order. A warp reads a row.
template <typename Index, typename Value>
__global__ void __launch_bounds__(THREADS, 4)
scatter_moments(const int64* __restrict__ indptr, const Index* __restrict__ indices,
                const Value* __restrict__ data, int64 flags, const double* __restrict__ row_factor,
                const double* __restrict__ column_factor, const double* __restrict__ row_scale,
                const Affine<double>* __restrict__ affine, const double* __restrict__ center,
                double* __restrict__ out, int64 n_rows, int64 n_columns) {
  for (int64 row = warp_number(); row < n_rows; row += int64(gridDim.x) * WARPS) {
    const RowForm<double> form(flags, row_factor, column_factor, row_scale, affine, row);
    const int64 end = indptr[row + 1];
#pragma unroll 1
    for (int64 entry = indptr[row] + threadIdx.x % WARP; entry < end; entry += WARP) {
      const int column = indices[entry];
      const double y = form.apply<double>(column, data[entry]);
      const double shifted = center ? y - center[column] : y;
      atomicAdd(out + column, shifted);
      atomicAdd(out + n_columns + column, shifted * shifted);
      if (y != 0) atomicAdd(out + 2 * n_columns + column, 1.0);
      atomicAdd(out + 3 * n_columns + column, 1.0);
    }
  }
}
