// As much of CUDA C++ as the kernels use, for a host compiler. Grids and blocks are 1-D.
#pragma once

#include "scheduler.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::sync_block(__LINE__)

inline float log1pf(float x) { return __builtin_log1pf(x); }
inline double log1p(double x) { return __builtin_log1p(x); }
inline double rint(double x) { return __builtin_rint(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline double floor(double x) { return __builtin_floor(x); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double fabs(double x) { return __builtin_fabs(x); }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T __ldg(const T* address) { return *address; }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}

// Relaxed, as on a GPU: an atomic orders nothing else.
#define ATOMIC(name, builtin)                           \
  template <typename T>                                 \
  T name(T* address, decltype(+T()) value) {            \
    return builtin(address, value, __ATOMIC_RELAXED);   \
  }
ATOMIC(atomicAdd, __atomic_fetch_add)
ATOMIC(atomicSub, __atomic_fetch_sub)
ATOMIC(atomicOr, __atomic_fetch_or)
ATOMIC(atomicAnd, __atomic_fetch_and)
ATOMIC(atomicXor, __atomic_fetch_xor)
ATOMIC(atomicExch, __atomic_exchange_n)
#undef ATOMIC

template <typename T>
T atomicMin(T* address, T value) {
  T old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(address, &old, min(old, value), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return old;
}

template <typename Real>
Real add_atomically(Real* address, Real value) {
  Real old, sum;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do sum = old + value;
  while (!__atomic_compare_exchange(address, &old, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}
inline float atomicAdd(float* address, float value) { return add_atomically(address, value); }
inline double atomicAdd(double* address, double value) { return add_atomically(address, value); }

inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int x) { return emulator::exchange(mask, x != 0, 0).ballot; }
inline int __any_sync(unsigned mask, int x) { return __ballot_sync(mask, x) != 0; }
inline int __all_sync(unsigned mask, int x) { return __ballot_sync(mask, !x) == 0; }

// A warp is cut into groups of `width` lanes, and `lane` counts within the caller's group.
template <typename T>
T __shfl_sync(unsigned mask, T x, int lane, int width = 32) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = emulator::exchange(mask, bits, threadIdx.x % 32 / width * width + (lane & (width - 1))).value;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

template <typename T>
T __shfl_up_sync(unsigned mask, T x, unsigned delta, int width = 32) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, x, lane >= delta ? lane - delta : lane, width);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T x, unsigned delta, int width = 32) {
  const unsigned lane = threadIdx.x % width;
  return __shfl_sync(mask, x, lane + delta < unsigned(width) ? lane + delta : lane, width);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x ^ bits);
}

namespace emulator {

// CuPy packs every Python int as 64 bits, so a parameter of any other type must not compile.
template <typename T> struct Parameter;
template <typename T> struct Parameter<T*> { static constexpr char letter = 'p'; };
template <> struct Parameter<long long> { static constexpr char letter = 'i'; };

template <typename... Ts>
const char* signature_of(void (*)(Ts...)) {
  static const char letters[] = {Parameter<Ts>::letter..., 0};
  return letters;
}

template <typename... Ts>
void call(void (*kernel)(Ts...), void** parameters) {
  struct InOrder {  // the items of a braced list are worked out from left to right
    InOrder(void (*kernel)(Ts...), Ts... arguments) { kernel(arguments...); }
  };
  InOrder{kernel, *static_cast<Ts*>(*parameters++)...};
}

}  // namespace emulator
