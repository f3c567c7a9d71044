// Finding a row among parts, and visiting its entries under their new columns and in the whole's
// type. kernels/parts.py lays out the runs, the table and the maps. It needs numbers.cuh.
//
// A row's source may be plain or packed, and of any type. All threads of a block read the same
// row, so the branches on those never diverge, and one kernel serves any mix of parts.

#include "packed.cuh"

struct Run {
  int64 first_row, source, source_row, map, copies;
};

struct Source {
  const int64* indptr;
  const void *indices, *data;  // or words, and word_offsets
  int64 flags, n_words;
};

constexpr int PACKED = 32, WIDE_INDICES = 16, TYPE_BITS = 15;
// VALUE_TYPES of kernels/csr.py.
enum ValueType { U8, I8, U16, I16, I32, U32, I64, F16, F32, F64 };

// The number whose bits, in the type `type`, are the low ones of `bits`. Value holds it exactly.
template <typename Value>
__device__ __forceinline__ Value value_of(uint64 bits, int type) {
  typedef Encode<Value> To;
  if (type == F16) return To::from(number(Float16{(unsigned short)bits}));
  if (type == F32) return To::from(__uint_as_float(unsigned(bits)));
  if (type == F64) return To::from(__longlong_as_double(int64(bits)));
  const int spare = type == I8 ? 56 : type == I16 ? 48 : type == I32 ? 32 : 0;
  return To::from(int64(bits << spare) >> spare);
}

__device__ __forceinline__ uint64 bits_at(const void* data, int64 entry, int type) {
  if (type <= I8) return __ldg(static_cast<const unsigned char*>(data) + entry);
  if (type <= I16 || type == F16) return __ldg(static_cast<const unsigned short*>(data) + entry);
  if (type == I64 || type == F64) return __ldg(static_cast<const uint64*>(data) + entry);
  return __ldg(static_cast<const unsigned*>(data) + entry);
}

// One row of the parts. Index is the element type of `maps`.
template <typename Index>
struct PartRow {
  const void *indices, *data;
  const Index *map, *copies;  // either may be null
  int64 start;
  unsigned length;
  int flags;

  // Every warp finds the row's run for itself, by a 32-way search. `chosen` may be null.
  __device__ __forceinline__ PartRow(const Source* table, const Run* runs, int64 n_runs,
                                     const Index* maps, const int64* chosen, int64 row) {
    if (chosen) row = chosen[row];
    for (int left = int(n_runs); left > 1;) {
      const int step = (left - 1) / WARP + 1, probe = threadIdx.x % WARP * step;
      const bool is_before = probe < left && runs[probe].first_row <= row;
      const int skipped = (__popc(__ballot_sync(ALL_LANES, is_before)) - 1) * step;
      runs += skipped;
      left = min(step, left - skipped);
    }
    const Source source = table[runs->source];
    row += runs->source_row - runs->first_row;
    map = runs->map < 0 ? nullptr : maps + runs->map;
    copies = runs->copies < 0 ? nullptr : maps + runs->copies;
    indices = source.indices, data = source.data, flags = int(source.flags);
    start = __ldg(source.indptr + row);
    length = unsigned(__ldg(source.indptr + row + 1) - start);
    if (flags & PACKED) start = __ldg(static_cast<const int64*>(data) + row);
  }

  // Calls visit(entry, column, value) for the first `count` entries. A column that goes nowhere is
  // n_columns. All threads take part.
  template <typename Value, typename Visit>
  __device__ __forceinline__ void each(unsigned count, Scan<unsigned>& scan, Visit visit) const {
    const int type = flags & TYPE_BITS;
    if (flags & PACKED) {
      const auto one = [&](unsigned entry, unsigned rank, const unsigned* values, unsigned width) {
        if (entry < count)
          visit(entry, mapped(rank), value_of<Value>(field(values, width) + 1, type));
      };
      decode(static_cast<const unsigned*>(indices) + start, length, scan, one);
      return;
    }
    // A thread asks for two entries, then for both their columns: two trips to memory, not six.
#pragma unroll 1
    for (unsigned one = threadIdx.x; one < count; one += 2 * THREADS) {
      const unsigned other = one + THREADS < count ? one + THREADS : one;
      const unsigned stored[2] = {index_at(one), index_at(other)};
      const uint64 bits[2] = {bits_at(data, start + one, type), bits_at(data, start + other, type)};
      const unsigned columns[2] = {mapped(stored[0]), mapped(stored[1])};
      visit(one, columns[0], value_of<Value>(bits[0], type));
      if (other != one) visit(other, columns[1], value_of<Value>(bits[1], type));
    }
  }

  __device__ __forceinline__ unsigned index_at(unsigned entry) const {
    return unsigned(bits_at(indices, start + entry, flags & WIDE_INDICES ? U32 : U16));
  }

  __device__ __forceinline__ unsigned mapped(unsigned stored) const {
    return map ? unsigned(__ldg(map + stored)) : stored;
  }
};
