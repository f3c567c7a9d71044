// The kernel that people write by hand, as a rival: after `out` has been zeroed, each thread
// stores one entry. A row gets enough blocks for a row of mean length, and a longer one loops,
// so that the grid isn't mostly idle blocks.

#include "numbers.cuh"

template <typename Out>
__global__ void scatter(const int64* __restrict__ indptr, const int* __restrict__ indices,
                        const float* __restrict__ data, int64 n_columns, int64 blocks_a_row,
                        const int64* __restrict__ rows, Out* __restrict__ out) {
  const int64 slot = blockIdx.x / unsigned(blocks_a_row), row = rows[slot];
  const int64 first = indptr[row] + blockIdx.x % unsigned(blocks_a_row) * blockDim.x + threadIdx.x;
  for (int64 entry = first; entry < indptr[row + 1]; entry += blocks_a_row * blockDim.x) {
    out[slot * n_columns + indices[entry]] = Encode<Out>::from(data[entry]);
  }
}
