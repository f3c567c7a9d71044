// The draws of kernels/draws.py: a pure function of the epoch's key, a row, a purpose and a counter.

typedef unsigned long long uint64;

enum Purpose { SELECT, TIES, BIN, HIDE, THIN, THIN_RATE };

struct RowDraws {
  unsigned low, high;

  // `row` is its number in the whole matrix.
  __device__ __forceinline__ RowDraws(long long key, long long row, Purpose purpose) {
    uint64 z = (16 * uint64(row) + purpose) * 0x9E3779B97F4A7C15ull + uint64(key);
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    z ^= z >> 31;
    low = unsigned(z), high = unsigned(z >> 32);
  }

  static __device__ __forceinline__ unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
  }

  // Uniform on 32 bits. Two counters never give the same draw.
  __device__ __forceinline__ unsigned operator()(unsigned counter) const {
    return mix(mix(counter ^ low) + high);
  }

  // The counter that gives this draw.
  __device__ __forceinline__ unsigned counter_of(unsigned draw) const {
    return unmix(unmix(draw) - high) ^ low;
  }

  static __device__ __forceinline__ unsigned unmix(unsigned x) {
    x = (x ^ x >> 16) * 0x43021123u;
    x = (x ^ x >> 15 ^ x >> 30) * 0x1D69E2A5u;
    return x ^ x >> 16;
  }
};
