// Rows of parts as canonical CSR rows: row rows[k] is written from indptr[k] on, and lengths[k]
// says how many entries it turned out to have.
//
// One block makes one row. A row with no map is copied. Any other is sorted as in unpack.cu, with
// no comparisons, a tile of columns at a time:
//   1. Mark each entry's column, and that column's copies, in a bitmap.
//   2. For each word of the bitmap, count the marks before it.
//   3. Read the row again, now from the cache. An entry's place is the number of marks before it.
// Where columns are added up, step 3 adds to 64-bit sums instead. Those that aren't zero are then
// moved together and narrowed.

#include "numbers.cuh"
#include "parts.cuh"

__device__ __forceinline__ void add_to(double* sum, double x) { atomicAdd(sum, x); }
__device__ __forceinline__ void add_to(int64* sum, int64 x) {
  atomicAdd(reinterpret_cast<uint64*>(sum), uint64(x));
}

// Index and Column are the element types of `maps` and `indices`, and Sum is double or int64.
// `sums` is scratch as long as `data`, or null if nothing is added. `tile_columns` is a multiple
// of 32, and dynamic shared memory is tile_columns / 4 bytes.
template <typename Index, typename Column, typename Value, typename Sum>
__global__ void __launch_bounds__(THREADS, 3)
read_parts(const Source* __restrict__ table, const Run* __restrict__ runs, int64 n_runs,
           const Index* __restrict__ maps, const int64* __restrict__ chosen, int64 n_columns,
           int64 tile_columns, const int64* __restrict__ rows, const int64* __restrict__ indptr,
           Column* indices, Value* __restrict__ data, Sum* sums, int64* __restrict__ lengths) {
  extern __shared__ Vector vectors[];
  __shared__ unsigned scanned[2][WARPS];
  Scan<unsigned> scan{scanned, 0};
  const unsigned thread = threadIdx.x;

  const int64 start = indptr[blockIdx.x];
  const unsigned room = unsigned(indptr[blockIdx.x + 1] - start);
  if (!room) {
    if (!thread) lengths[blockIdx.x] = 0;
    return;
  }
  const PartRow<Index> row(table, runs, n_runs, maps, chosen, rows[blockIdx.x]);
  indices += start;
  data += start;
  if (!row.map) {
    row.template each<Value>(row.length, scan, [&](unsigned entry, unsigned column, Value value) {
      indices[entry] = Column(column);
      data[entry] = value;
    });
    if (!thread) lengths[blockIdx.x] = row.length;
    return;
  }
  if (sums) {
    sums += start;
    for (unsigned k = thread; k < room; k += THREADS) sums[k] = 0;
  }

  const unsigned end = unsigned(n_columns), n_marks = unsigned(tile_columns) / 32;
  unsigned* const marks = reinterpret_cast<unsigned*>(vectors);
  unsigned* const marks_before = marks + n_marks;
  // Each thread counts a run of words. An odd length keeps a warp's runs in different banks.
  const unsigned run = (n_marks + THREADS - 1) / THREADS | 1, first = thread * run;
  const unsigned last = min(first + run, n_marks);
  unsigned placed = 0;

#pragma unroll 1
  for (unsigned left = 0; left < end; left += 32 * n_marks) {
    // Calls visit(column - left, value) for each entry and copy that is in this tile.
    const auto in_tile = [&](auto visit) {
      row.template each<Value>(row.length, scan, [&](unsigned, unsigned column, Value value) {
        for (; column < end; column = row.copies ? unsigned(row.copies[column]) : end)
          if (column - left < 32 * n_marks) visit(column - left, value);
      });
    };
    for (unsigned m = thread; m < 2 * n_marks; m += THREADS) marks[m] = 0;  // and marks_before
    __syncthreads();
    in_tile([&](unsigned j, Value) { atomicOr(marks + j / 32, 1u << j % 32); });
    __syncthreads();

    unsigned in_run = 0;
#pragma unroll 1
    for (unsigned m = first; m < last; ++m) in_run += __popc(marks[m]);
    unsigned before = scan(in_run, placed);
#pragma unroll 1
    for (unsigned m = first; m < last; ++m) {
      marks_before[m] = before;
      // Several entries may share a place, so its column is written here, once.
      for (unsigned word = sums ? marks[m] : 0, place = before; word; word &= word - 1)
        indices[place++] = Column(left + 32 * m + __ffs(int(word)) - 1);
      before += __popc(marks[m]);
    }
    __syncthreads();

    in_tile([&](unsigned j, Value value) {
      const unsigned place = marks_before[j / 32] + __popc(marks[j / 32] & ((1u << j % 32) - 1));
      if (sums) return add_to(sums + place, Encode<Sum>::from(number(value)));
      indices[place] = Column(left + j);
      data[place] = value;
    });
    __syncthreads();
  }

  if (sums) {  // a round's entries move left, and the scan's barrier follows their reading
    const unsigned n_sums = placed;
    placed = 0;
#pragma unroll 1
    for (unsigned done = 0; done < n_sums; done += THREADS) {
      const unsigned k = done + thread;
      const Sum sum = k < n_sums ? sums[k] : Sum(0);
      const Column column = k < n_sums ? indices[k] : Column(0);
      const unsigned place = scan(sum != 0, placed);
      if (sum != 0) indices[place] = column, data[place] = Encode<Value>::from(sum);
    }
  }
  if (!thread) lengths[blockIdx.x] = placed;
}
