// Prefix sums over a warp, and over a block of THREADS threads.

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// The sum of `x` over this lane and those before it.
template <typename T>
__device__ __forceinline__ T running_sum(T x) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (int(threadIdx.x % WARP) >= step) x += earlier;
  }
  return x;
}

// Prefix sums over all threads, one call after another. Calls alternate between two rows of
// shared memory: a row is written again only after the next call's barrier, so one is enough.
template <typename T>
struct Scan {
  T (*sums)[WARPS];
  int turn;

  // Returns `carry` plus the `x` of all earlier threads, and adds every thread's `x` to `carry`.
  __device__ __forceinline__ T operator()(T x, T& carry) {
    const int warp = threadIdx.x / WARP;
    const T in_warp = running_sum(x);
    turn ^= 1;
    if (threadIdx.x % WARP == WARP - 1) sums[turn][warp] = in_warp;
    __syncthreads();
    T before = carry + in_warp - x;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const T sum = sums[turn][w];
      before += w < warp ? sum : 0;
      carry += sum;
    }
    return before;
  }
};
