// Binomial thinning, as kernels/thinning.py defines it.
//
// A warp thins a row, in three steps:
//
// 1. Large counts are rare and dear, so one lane at a time would keep 31 waiting. Each lane finds
//    those among its next 32 entries, then all draw theirs together, and set the results aside in
//    the output.
// 2. The warp builds the triangle of its rate in shared memory, a lane for each k.
// 3. A small count costs one hash and a binary search of its line. A ballot gives each entry that is
//    left its place, from the start of the row's room on. The launcher closes the gaps between rows.

#include "numbers.cuh"
#include "draws.cuh"

constexpr int THREADS = 256, WARP = 32;
constexpr unsigned ALL_LANES = ~0u;
// Entries that a lane asks for before it looks at any, so that they cost one trip to memory.
constexpr int IN_FLIGHT = 4;

constexpr unsigned TABULATED = WARP;
constexpr double INVERTED_MEAN = 30, INVERTED_MOST = 128;
constexpr int64 CERTAIN = 1ll << 32;

// A product that the compiler may not fuse with a sum. Every product of doubles here is one.
__device__ __forceinline__ double mul(double a, double b) { return __dmul_rn(a, b); }

__device__ __forceinline__ double logarithm(double x) {
  const int64 bits = __double_as_longlong(x), exponent = (bits - 0x3FE6A09E667F3BCDll) >> 52;
  const double mantissa = __longlong_as_double(bits - exponent * (1ll << 52));
  const double t = (mantissa - 1) / (mantissa + 1);
  double series = 0;
#pragma unroll
  for (int n = 10; n >= 0; --n) series = mul(series, mul(t, t)) + 2.0 / (2 * n + 1);
  return mul(double(exponent), 0.6931471805599453) + mul(t, series);
}

__device__ __forceinline__ double stirling(double k) {
  const double x = 1 / (k + 1), square = mul(x, x);
  return mul(1.0 / 12 - mul(1.0 / 360 - mul(1.0 / 1260, square), square), x);
}

// Each of the two attempts gives -1 if it must be made again.

__device__ __forceinline__ double invert(double n, double p, double u) {
  const double odds = p / (1 - p);
  double chance = 1, square = 1 - p, k = 0;
  for (unsigned bits = unsigned(n); bits; bits >>= 1, square = mul(square, square))
    if (bits & 1) chance = mul(chance, square);
  for (; u >= chance; k += 1) {
    if (k >= n || k >= INVERTED_MOST) return -1;
    u -= chance;
    chance = mul(chance, mul(odds, n - k) / (k + 1));
  }
  return k;
}

__device__ __forceinline__ double reject(double n, double p, double u, double v) {
  const double deviation = sqrt(mul(mul(n, p), 1 - p)), b = 1.15 + mul(2.53, deviation);
  const double a = mul(0.0248, b) + mul(0.01, p) - 0.0873, edge = 0.5 - fabs(u);
  const double k = floor(mul(mul(2, a) / edge + b, u) + (mul(n, p) + 0.5));
  if (k < 0 || k > n) return -1;
  if (edge >= 0.07 && v <= 0.92 - 4.2 / b) return k;
  const double odds = p / (1 - p), mode = floor(mul(n + 1, p));
  const double height =
      logarithm(mul(v, mul(2.83 + 5.1 / b, deviation)) / (a / mul(edge, edge) + b));
  const double log_ratio =
      mul(mode + 0.5, logarithm((mode + 1) / mul(odds, n - mode + 1))) +
      mul(n + 1, logarithm((n - mode + 1) / (n - k + 1))) +
      mul(k + 0.5, logarithm(mul(odds, n - k + 1) / (k + 1))) +
      (stirling(mode) + stirling(n - mode) - stirling(k) - stirling(n - k));
  return height <= log_ratio ? k : -1;
}

__device__ __forceinline__ unsigned large(unsigned count, unsigned rate, const RowDraws draws) {
  const double n = count, p = mul(rate, 0x1p-32);
  double drawn = -1;
  for (unsigned counter = 0; drawn < 0; counter += 2) {
    const double u = mul(draws(counter) + 0.5, 0x1p-32), v = mul(draws(counter + 1) + 0.5, 0x1p-32);
    drawn = mul(n, p) < INVERTED_MEAN ? invert(n, p, u) : reject(n, p, u - 0.5, v);
  }
  return unsigned(drawn);
}

// How many of the `count` falling numbers of its line are above `uniform`.
__device__ __forceinline__ unsigned look_up(const unsigned* above, unsigned count,
                                            unsigned uniform) {
  const unsigned* const line = above + count * (count - 1) / 2;
  unsigned drawn = 0;
#pragma unroll
  for (unsigned step = TABULATED / 2; step; step /= 2)
    if (drawn + step <= count && uniform < line[drawn + step - 1]) drawn += step;
  return drawn;
}

// Row rows[k], or row k if `rows` is null, is written from offsets[k] on, and its length to
// lengths[k]. `rates` may be null. Word is the unsigned type of the counts' size.
// Asking for more blocks a multiprocessor would make the large counts spill registers on sm_100.
template <typename Index, typename Word>
__global__ void __launch_bounds__(THREADS, 2)
thin(const int64* __restrict__ indptr, const Index* __restrict__ indices,
     const Word* __restrict__ data, const int64* __restrict__ rows, int64 n_rows, int64 key,
     const int64* __restrict__ ids, int64 low, int64 high, const int64* __restrict__ rates,
     int64 rest, const int64* __restrict__ offsets, Index* __restrict__ out_indices,
     Word* __restrict__ out_data, int64* __restrict__ lengths) {
  __shared__ unsigned triangles[THREADS / WARP][TABULATED * (TABULATED - 1) / 2];
  unsigned* const above = triangles[threadIdx.x / WARP];
  const unsigned lane = threadIdx.x % WARP;
  const int64 slot = int64(blockIdx.x) * (THREADS / WARP) + threadIdx.x / WARP;
  if (slot >= n_rows) return;

  const int64 spread = RowDraws(key, ids[slot], THIN_RATE)(0) >> 1;
  const int64 given = rates ? rates[slot] : low + ((high - low) * spread >> 31);
  const bool is_rest = (2 * given > CERTAIN) != bool(rest);
  const unsigned rate = unsigned(min(given, CERTAIN - given));
  const RowDraws draws(key, ids[slot], THIN);
  const int64 from = indptr[rows ? rows[slot] : slot], to = offsets[slot];
  const unsigned length = unsigned(offsets[slot + 1] - to);
  indices += from, data += from, out_indices += to, out_data += to;

#pragma unroll 1
  for (unsigned base = lane; base < length; base += 32 * WARP) {
    unsigned found = 0;
#pragma unroll 8
    for (unsigned k = 0; k < 32; ++k)
      if (base + k * WARP < length) found |= unsigned(data[base + k * WARP] >= TABULATED) << k;
    for (; found; found &= found - 1) {
      const unsigned at = base + (__ffs(found) - 1) * WARP;
      const int64 row_key = int64(uint64(draws.high) << 32 | draws.low);
      out_data[at] = Word(large(data[at], rate, RowDraws(row_key, indices[at], THIN)));
    }
  }

  unsigned own = 0;
#pragma unroll 1
  for (unsigned n = 1; n < TABULATED; ++n) {
    const unsigned before = __shfl_up_sync(ALL_LANES, own, 1), upper = lane ? before : 1u << 31;
    own += unsigned((uint64(upper - own) * rate + (1u << 31)) >> 32);
    if (lane < n) above[n * (n - 1) / 2 + lane] = own;
  }
  __syncwarp();

  unsigned kept = 0;
#pragma unroll 1
  for (unsigned base = 0; base < length; base += IN_FLIGHT * WARP) {
    unsigned column[IN_FLIGHT] = {}, count[IN_FLIGHT] = {}, drawn[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const unsigned at = base + k * WARP + lane;
      if (at < length) column[k] = indices[at], count[k] = data[at];
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      drawn[k] = count[k] < TABULATED ? look_up(above, count[k], draws(column[k]) >> 1)
                                      : out_data[base + k * WARP + lane];
      if (is_rest) drawn[k] = count[k] - drawn[k];
    }
    __syncwarp();  // what was set aside has been read, and may be overwritten
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const unsigned left = __ballot_sync(ALL_LANES, drawn[k] != 0);
      const unsigned at = kept + __popc(left & ((1u << lane) - 1));
      if (drawn[k]) out_indices[at] = Index(column[k]), out_data[at] = Word(drawn[k]);
      kept += __popc(left);
    }
  }
  if (lane == 0) lengths[slot] = kept;
}
