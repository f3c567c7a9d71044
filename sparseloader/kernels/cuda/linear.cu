// A linear layer on sparse rows x, and its weight's gradient:
//
//   out[i, o]     = sum over j of x[i, j] * weight[o, j]
//   weight[o, j] += sum over i of x[i, j] * gradient[i, o]
//
// A block takes one row and 32 outputs, one for each lane. Its warps take turns with runs of the
// row's entries. weight[o, j] lies at o * output_step + j * column_step, so where `output_step` is
// 1, a warp touches one line for each entry. Blocks of the same outputs are neighbours in the grid,
// so that their part of the weight stays in L2.

#include "numbers.cuh"

constexpr int WARP = 32, WARPS = 8;
// Entries that a thread asks for before it looks at any, so that they cost one trip to memory.
constexpr int IN_FLIGHT = 8;

// The warps' sums are added in order, so the result is the same in every run.
template <typename Index, typename Real>
__global__ void __launch_bounds__(WARP * WARPS, 4)
linear(const int64* __restrict__ indptr, const Index* __restrict__ indices,
       const Real* __restrict__ values, int64 n_rows, int64 n_outputs, int64 output_step,
       int64 column_step, const Real* __restrict__ weight, Real* __restrict__ out) {
  __shared__ Real sums[WARPS][WARP];
  const unsigned lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int64 row = blockIdx.x % unsigned(n_rows);
  const int64 output = int64(blockIdx.x / unsigned(n_rows)) * WARP + lane;
  const int64 end = output < n_outputs ? indptr[row + 1] : 0;
  Real sum = 0;
#pragma unroll 1
  for (int64 base = indptr[row] + warp * IN_FLIGHT; base < end; base += WARPS * IN_FLIGHT) {
    Real x[IN_FLIGHT] = {}, w[IN_FLIGHT] = {};
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      if (base + k < end) {
        x[k] = values[base + k];
        w[k] = weight[output * output_step + indices[base + k] * column_step];
      }
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) sum += x[k] * w[k];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp == 0 && output < n_outputs) {
    for (int other = 1; other < WARPS; ++other) sum += sums[other][lane];
    out[row * n_outputs + output] = sum;
  }
}

// Rows that share a column are added in any order, so the last bits may differ between runs.
template <typename Index, typename Real>
__global__ void __launch_bounds__(WARP * WARPS, 4)
linear_gradient(const int64* __restrict__ indptr, const Index* __restrict__ indices,
                const Real* __restrict__ values, int64 n_rows, int64 n_outputs, int64 output_step,
                int64 column_step, Real* __restrict__ weight, const Real* __restrict__ gradient) {
  const int64 row = blockIdx.x % unsigned(n_rows);
  const int64 output = int64(blockIdx.x / unsigned(n_rows)) * WARP + threadIdx.x % WARP;
  if (output >= n_outputs) return;
  const Real factor = gradient[row * n_outputs + output];
  const int64 end = indptr[row + 1];
#pragma unroll 4
  for (int64 entry = indptr[row] + threadIdx.x / WARP; entry < end; entry += WARPS) {
    atomicAdd(weight + output * output_step + indices[entry] * column_step, values[entry] * factor);
  }
}
