// Rows of a ragged array, copied end to end: row k of `out` is row rows[k] of `array`.
//
// One block copies one row, with neighbouring threads on neighbouring elements. Each byte is
// read once and written once. Word is any type of the elements' size.

#include "numbers.cuh"

constexpr int THREADS = 256;

template <typename Word>
__global__ void __launch_bounds__(THREADS)
take(const int64* __restrict__ offsets, const Word* __restrict__ array,
     const int64* __restrict__ rows, const int64* __restrict__ out_offsets,
     Word* __restrict__ out) {
  const Word* const from = array + offsets[rows[blockIdx.x]];
  Word* const to = out + out_offsets[blockIdx.x];
  const int64 length = out_offsets[blockIdx.x + 1] - out_offsets[blockIdx.x];
#pragma unroll 4
  for (int64 k = threadIdx.x; k < length; k += THREADS) to[k] = from[k];
}
