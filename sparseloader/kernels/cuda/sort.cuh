// Any number of keys in order, from one block and a fixed buffer of shared memory.
//
// The keys are never stored whole. A caller gives `each(use)`, which works this thread's share of
// them out again and calls use(key) on each. While more are left than the buffer holds, a radix
// select finds a limit under which enough of them fit. Those are collected and sorted by a bitonic
// network, of which a thread does three stages on eight keys for each trip through shared memory.

#include "scan.cuh"

// Ordered by `value`, then by `tie`. The keys of one sort are distinct.
template <typename Bits>
struct alignas(2 * sizeof(Bits)) Key {
  unsigned tie;
  Bits value;

  static constexpr int DIGITS = sizeof(Bits) + 4;  // bytes, the most significant first
  static __device__ __forceinline__ Key greatest() { return {~0u, ~Bits(0)}; }

  __device__ __forceinline__ bool operator<(Key other) const {
    if constexpr (sizeof(Bits) == 4) {
      return (uint64(value) << 32 | tie) < (uint64(other.value) << 32 | other.tie);
    } else {
      return value < other.value || (value == other.value && tie < other.tie);
    }
  }

  __device__ __forceinline__ unsigned digit(int place) const {
    const int shift = 8 * (DIGITS - 1 - place);
    return (shift < 32 ? tie >> shift : unsigned(value >> (shift - 32))) & 0xFF;
  }

  __device__ __forceinline__ void flip(int place, unsigned bits) {
    const int shift = 8 * (DIGITS - 1 - place);
    if (shift < 32) tie ^= bits << shift;
    else value ^= Bits(bits) << (shift - 32);
  }
};

template <typename Bits>
struct Sorter {
  using K = Key<Bits>;
  static constexpr unsigned CAPACITY = sizeof(Bits) == 4 ? 4096 : 1024;

  struct Shared {
    K keys[CAPACITY + CAPACITY / 16];
    unsigned histogram[THREADS], sums[2][WARPS], collected, digit, before, through;
  };

  Shared& shared;
  Scan<unsigned> scan;
  unsigned collected;

  // A barrier must come before the first use.
  __device__ __forceinline__ Sorter(Shared& shared) : shared(shared), scan{shared.sums, 0}, collected(0) {
    shared.histogram[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.collected = 0;
  }

  // One slot in 17 is skipped, so that threads with eight neighbouring keys use different banks.
  __device__ __forceinline__ K& operator[](unsigned at) const { return shared.keys[at + at / 16]; }

  // A limit that `count` keys don't exceed, for some count from `least` to `most`.
  template <typename Each>
  __device__ __forceinline__ K cut(Each each, unsigned least, unsigned most, unsigned& count) {
    K low{0, 0}, high = K::greatest();
    unsigned below = 0;
#pragma unroll 1
    for (int place = 0;; ++place) {
      each([&](K key) {
        if (!(key < low) && !(high < key)) atomicAdd(shared.histogram + key.digit(place), 1u);
      });
      __syncthreads();
      const unsigned here = shared.histogram[threadIdx.x], before = scan(here, below);
      if (before < least && least <= before + here) {
        shared.digit = threadIdx.x, shared.before = before, shared.through = before + here;
      }
      shared.histogram[threadIdx.x] = 0;
      __syncthreads();
      low.flip(place, shared.digit), high.flip(place, 0xFF ^ shared.digit);
      below = shared.before, count = shared.through;
      if (count <= most) return high;
    }
  }

  // Calls use(first, count) while (*this)[k] is the key of rank first + k, for k < count, until
  // `wanted` of the `total` keys have been seen. It ends with a barrier, unless none is wanted.
  template <typename Each, typename Use>
  __device__ __forceinline__ void in_order(Each each, unsigned total, unsigned wanted, Use use) {
    K last{0, 0};
#pragma unroll 1
    for (unsigned done = 0, count; done < wanted; done += count) {
      const auto each_left = [&](auto use_key) {
        each([&](K key) {
          if (!done || last < key) use_key(key);
        });
      };
      K limit = K::greatest();
      count = total - done;
      if (count > CAPACITY) limit = cut(each_left, min(wanted - done, CAPACITY / 2), CAPACITY, count);
      each_left([&](K key) {
        if (!(limit < key)) (*this)[atomicAdd(&shared.collected, 1u) - collected] = key;
      });
      collected += count, last = limit;
      sort(count);
      use(done, count);
      __syncthreads();
    }
  }

  __device__ __forceinline__ void sort(unsigned count) const {
    const unsigned padded = count <= 8 ? 8 : 1u << (32 - __clz(count - 1));
#pragma unroll 1
    for (unsigned at = count + threadIdx.x; at < padded; at += THREADS) (*this)[at] = K::greatest();
    __syncthreads();
#pragma unroll 1
    for (unsigned size = 2; size <= padded; size *= 2) {
#pragma unroll 1
      for (unsigned widest = size / 2; widest; widest /= 8) {
        const unsigned stride = max(widest / 4, 1u);
#pragma unroll 1
        for (unsigned t = threadIdx.x; t < padded / 8; t += THREADS) {
          merge_eight((t & ~(stride - 1)) * 8 + (t & (stride - 1)), stride, widest, size);
        }
        __syncthreads();
      }
    }
  }

  // The stages whose partners are up to `widest` apart. Runs of `size` go up and down in turn.
  __device__ __forceinline__ void merge_eight(unsigned first, unsigned stride, unsigned widest,
                                              unsigned size) const {
    K keys[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) keys[k] = (*this)[first + k * stride];
#pragma unroll
    for (int apart = 4; apart; apart /= 2) {
      if (apart * stride > widest) continue;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (k & apart) continue;
        const K one = keys[k], other = keys[k | apart];
        const bool swaps = (other < one) != bool((first + k * stride) & size);
        keys[k] = swaps ? other : one, keys[k | apart] = swaps ? one : other;
      }
    }
#pragma unroll
    for (int k = 0; k < 8; ++k) (*this)[first + k * stride] = keys[k];
  }
};
