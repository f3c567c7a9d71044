// The stored entries of y[rows, :], end to end: their columns as int64, and their values.
//
// A team of threads, from a warp to a block, copies one row, with neighbouring threads on
// neighbouring entries. Each entry is read once and written once, and nothing else is needed.

#include "form.cuh"

constexpr int THREADS = 256;
// Entries that a thread asks for before it looks at any, so that they cost one trip to memory.
constexpr int IN_FLIGHT = 4;

// Row rows[k] goes to the outputs from offsets[k] - offsets[0] on. A null `rows` stands for all
// rows in order, and a null `columns` isn't written. `team` is a power of two, at most THREADS.
// Asking for four blocks a multiprocessor lets the compiler use 64 registers, and spill none.
template <typename Index, typename Value, typename Out, typename Real>
__global__ void __launch_bounds__(THREADS, 4)
sparse_rows(const int64* __restrict__ indptr, const Index* __restrict__ indices,
            const Value* __restrict__ data, int64 flags, const Real* __restrict__ row_factor,
            const Real* __restrict__ column_factor, const Real* __restrict__ row_scale,
            const Affine<Real>* __restrict__ affine, int64 team, int64 count,
            const int64* __restrict__ rows, const int64* __restrict__ offsets,
            int64* __restrict__ columns, Out* __restrict__ values) {
  const unsigned size = unsigned(team), teams = THREADS / size;
  for (int64 slot = int64(blockIdx.x) * teams + threadIdx.x / size; slot < count;
       slot += int64(gridDim.x) * teams) {
    const int64 row = rows ? rows[slot] : slot;
    const int64 from = indptr[row], to = offsets[slot] - offsets[0];
    const unsigned length = unsigned(offsets[slot + 1] - offsets[slot]);
    const RowForm<Real> form(flags, row_factor, column_factor, row_scale, affine, row);
#pragma unroll 1
    for (unsigned base = threadIdx.x % size; base < length; base += IN_FLIGHT * size) {
      int column[IN_FLIGHT] = {};
      Value value[IN_FLIGHT] = {};
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const unsigned at = base + k * size;
        if (at < length) column[k] = indices[from + at], value[k] = data[from + at];
      }
#pragma unroll
      for (int k = 0; k < IN_FLIGHT; ++k) {
        const unsigned at = base + k * size;
        if (at >= length) break;
        if (columns) columns[to + at] = column[k];
        values[to + at] = form.template apply<Out>(column[k], value[k]);
      }
    }
  }
}
