// Writing a tile of a dense row from shared memory, in 16-byte stores. It needs numbers.cuh.
//
// The tile starts `shift` elements into `vectors`: as far past a 16-byte boundary as `target` is.
template <int THREADS, typename Out>
__device__ __forceinline__ void write_tile(Out* target, const Vector* vectors, int shift,
                                           int width) {
  constexpr int PER_VECTOR = sizeof(Vector) / sizeof(Out);
  const int thread = threadIdx.x;
  const Out* const tile = reinterpret_cast<const Out*>(vectors) + shift;
  const int to_boundary = (PER_VECTOR - shift) % PER_VECTOR;
  const int head = to_boundary < width ? to_boundary : width;
  const int n_vectors = (width - head) / PER_VECTOR;
  const int tail = head + n_vectors * PER_VECTOR;
  const Vector* const from = vectors + (shift != 0);
  Vector* const to = reinterpret_cast<Vector*>(target + head);
  if (thread < head) target[thread] = tile[thread];
#pragma unroll 2
  for (int v = thread; v < n_vectors; v += THREADS) to[v] = from[v];
  if (tail + thread < width) target[tail + thread] = tile[tail + thread];
}
