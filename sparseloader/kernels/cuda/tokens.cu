// Rows as tokens: ids, values and two masks, each written once. kernels/tokens.py has the rules.
//
// One block makes one row, of any length, and needs no scratch memory. Each step reads the row
// again, from the cache, and works its values out again: that is cheaper than keeping them.
//   1. Count the entries.
//   2. For bins, go through the values in order, and keep the two that lie around each quantile.
//      An entry's R and L are then two binary searches.
//   3. Select. TOP sorts keys of value and column, and a key holds all that is written. FIRST and
//      RANDOM close entries up by a prefix sum, RANDOM after a radix select among their draws.
//      WEIGHTED searches running sums of the weights, a buffer of them at a time.

#include "form.cuh"
#include "draws.cuh"
#include "sort.cuh"

enum Selection { TOP, FIRST, RANDOM, WEIGHTED };
enum BinRule { LEFT, RIGHT, BETWEEN };

// A float's bits as a key that rises as the value falls, with NaN last. `value_of` undoes it.
template <typename Bits>
__device__ __forceinline__ Bits falling(Bits bits) {
  constexpr Bits SIZE = ~Bits(0) >> 1, INFINITE = sizeof(Bits) == 4 ? 0xFFull << 23 : 0x7FFull << 52;
  return (bits & SIZE) > INFINITE ? ~Bits(0) : bits > SIZE ? bits : SIZE - bits;
}

__device__ __forceinline__ unsigned bits_of(float x) { return __float_as_uint(x); }
__device__ __forceinline__ uint64 bits_of(double x) { return __double_as_longlong(x); }
__device__ __forceinline__ float value_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key : 0x7FFFFFFFu - key);
}
__device__ __forceinline__ double value_of(uint64 key) {
  return __longlong_as_double(key >> 63 ? key : (~0ull >> 1) - key);
}

// How many of the first `count` places pass `test`, given that those come first.
template <typename Test>
__device__ __forceinline__ unsigned leading(unsigned count, Test test) {
  unsigned found = 0;
#pragma unroll 1
  for (unsigned step = 1u << (31 - __clz(count)); step; step /= 2) {
    if (found + step <= count && test(found + step - 1)) found += step;
  }
  return found;
}

// The grid has a block for each of `rows`; one at or past `n_rows` is empty. A null `table` stands
// for the columns' numbers, and a null `hidden` isn't written. Dynamic shared memory is
// 2 * bins * sizeof(Real) bytes. WEIGHTED needs Real to be double.
template <typename Index, typename Value, typename Out, typename Real>
__global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 3 : 2)
tokens(const int64* __restrict__ indptr, const Index* __restrict__ indices,
       const Value* __restrict__ data, int64 flags, const Real* __restrict__ row_factor,
       const Real* __restrict__ column_factor, const Real* __restrict__ row_scale,
       const Affine<Real>* __restrict__ affine, int64 n_rows, int64 length, int64 n_start,
       int64 n_end, int64 pad, int64 select, int64 random_ties, int64 bins, int64 bin_rule,
       int64 hide, int64 epoch_key, const int64* __restrict__ table,
       const int64* __restrict__ special, const int64* __restrict__ rows,
       const int64* __restrict__ row_ids, int64* __restrict__ ids, Out* __restrict__ values,
       bool* __restrict__ mask, bool* __restrict__ hidden) {
  using Bits = decltype(bits_of(Real()));
  using K = Key<Bits>;
  extern __shared__ Vector vectors[];
  __shared__ typename Sorter<Bits>::Shared room;
  __shared__ uint64 weight_sums[2][WARPS], least_key;
  Sorter<Bits> sorter(room);
  if (threadIdx.x == 0) least_key = ~0ull;

  const int64 row = rows[blockIdx.x] < n_rows ? rows[blockIdx.x] : -1, row_id = row_ids[blockIdx.x];
  const int64 start = row < 0 ? 0 : indptr[row], out = blockIdx.x * length;
  const unsigned stored = row < 0 ? 0 : unsigned(indptr[row + 1] - start);
  const unsigned most = unsigned(length - n_start - n_end);
  const RowForm<Real> form(flags, row_factor, column_factor, row_scale, affine, row);
  const RowDraws selecting(epoch_key, row_id, select == TOP ? TIES : SELECT);
  const RowDraws binning(epoch_key, row_id, BIN), hiding(epoch_key, row_id, HIDE);

  // Whether stored place `at` holds an entry. If so, its key has its column as the tie.
  const auto read = [&](unsigned at, K& key) {
    if (at >= stored) return false;
    const int column = indices[start + at];
    const Bits bits = bits_of(form.template apply<Real>(column, data[start + at]));
    key = {unsigned(column), falling(bits)};
    return Bits(bits << 1) != 0 && (!table || table[column] >= 0);
  };
  const auto each = [&](auto use) {
    K key;
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < stored; at += THREADS) {
      if (read(at, key)) use(key);
    }
  };

  unsigned n = 0, mine = 0;
  each([&](K) { ++mine; });
  sorter.scan(mine, n);

  // The keys at the ranks just below and just above each quantile, counting from the least value.
  Bits* const floors = reinterpret_cast<Bits*>(vectors);
  Bits* const ceilings = floors + bins;
  const unsigned gaps = unsigned(bins - 2);
  sorter.in_order(each, n, bins ? n : 0, [&](unsigned first, unsigned count) {
#pragma unroll 1
    for (unsigned q = threadIdx.x; q <= gaps; q += THREADS) {
      // q (n - 1) / gaps, in parts that fit 32 bits. With two bins, R is 0 and L is 1.
      const unsigned by = max(gaps, 1u), whole = q * ((n - 1) / by), part = q * ((n - 1) % by);
      const unsigned below = gaps ? n - 1 - whole - part / by - first : -first;
      const unsigned above = n - 1 - whole - (part + by - 1) / by - first;
      if (below < count) floors[q] = sorter[below].value;
      if (above < count) ceilings[q] = sorter[above].value;
    }
  });
  const auto binned = [&](K key) {
    if (!bins) return key;
    const unsigned left = leading(gaps + 1, [&](unsigned q) { return floors[q] > key.value; });
    const unsigned right = leading(gaps + 1, [&](unsigned q) { return ceilings[q] >= key.value; });
    const unsigned offset = unsigned(uint64(binning(key.tie)) * (right - left) >> 32);
    const unsigned bin = bin_rule == LEFT    ? left + 1
                         : bin_rule == RIGHT ? right
                                             : min(left + 1 + offset, right);
    return K{key.tie, falling(bits_of(Real(bin)))};
  };
  const auto write = [&](unsigned place, K key, unsigned counter) {
    const int64 at = out + n_start + place;
    ids[at] = table ? table[key.tie] : key.tie;
    values[at] = Encode<Out>::from(value_of(key.value));
    if (hidden) hidden[at] = hiding(counter) < hide;
  };

  const unsigned count = select == WEIGHTED && n ? most : min(n, most);
  if (select == TOP) {
    const auto each_ranked = [&](auto use) {
      each([&](K key) { use(K{random_ties ? selecting(key.tie) : key.tie, binned(key).value}); });
    };
    sorter.in_order(each_ranked, n, count, [&](unsigned first, unsigned sorted) {
#pragma unroll 1
      for (unsigned k = threadIdx.x; k < min(sorted, count - first); k += THREADS) {
        K key = sorter[k];
        if (random_ties) key.tie = selecting.counter_of(key.tie);
        write(first + k, key, key.tie);
      }
    });
  } else if (select != WEIGHTED) {
    const auto drawn = [&](K key) { return K{0, Bits(selecting(key.tie)) << (8 * sizeof(Bits) - 32)}; };
    K limit = K::greatest();
    if (select == RANDOM && n > most) {
      const auto each_drawn = [&](auto use) { each([&](K key) { use(drawn(key)); }); };
      limit = sorter.cut(each_drawn, most, most, mine);
    }
#pragma unroll 1
    for (unsigned first = 0, placed = 0; placed < count; first += THREADS) {
      K key{0, 0};
      const bool is_kept = read(first + threadIdx.x, key) && !(limit < drawn(key));
      const unsigned place = sorter.scan(is_kept, placed);
      if (is_kept && place < count) write(place, binned(key), key.tie);
    }
  } else if constexpr (sizeof(Real) == 8) {
    uint64 least = ~0ull, weights = 0, total = 0, sum = 0;
    each([&](K key) { least = min(least, binned(key).value); });
    atomicMin(&least_key, least);
    __syncthreads();
    const double largest = value_of(least_key);
    const auto weight = [&](K key) { return unsigned(value_of(binned(key).value) / largest * 0x1p30); };
    Scan<uint64> scan{weight_sums, 0};
    each([&](K key) { weights += weight(key); });
    scan(weights, total);
#pragma unroll 1
    for (unsigned first = 0; first < stored; first += sorter.CAPACITY) {
      const uint64 from = sum;
      const unsigned size = min(stored - first, +sorter.CAPACITY);
      K key;
#pragma unroll 1
      for (unsigned k = threadIdx.x; k - threadIdx.x < size; k += THREADS) {
        const uint64 own = read(first + k, key) ? weight(key) : 0, before = scan(own, sum);
        sorter[k].value = before + own;  // the scan's barrier ends the last round's searches
      }
      __syncthreads();
#pragma unroll 1
      for (unsigned place = threadIdx.x; place < most; place += THREADS) {
        const uint64 u = selecting(place), target = u * (total >> 32) + (u * unsigned(total) >> 32);
        if (target < from || target >= sum) continue;
        read(first + leading(size, [&](unsigned k) { return sorter[k].value <= target; }), key);
        write(place, binned(key), place);
      }
    }
  }

#pragma unroll 1
  for (int64 k = threadIdx.x; k < length; k += THREADS) {
    const bool is_token = k < n_start + count + n_end;
    mask[out + k] = is_token;
    if (k >= n_start && k < n_start + count) continue;
    ids[out + k] = is_token ? special[k < n_start ? k : k - count] : pad;
    values[out + k] = Encode<Out>::from(0.0f);
    if (hidden) hidden[out + k] = false;
  }
}
