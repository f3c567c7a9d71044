// Element types, and conversions between them.
//
// The 16-bit floats are converted with integer operations, once for each stored entry. That
// costs nothing next to the memory traffic, and it keeps the kernels free of toolkit headers,
// so NVRTC alone can build them.

typedef long long int64;

struct Float16 {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// Sixteen bytes that move as one load or store. They may stand for elements of any type.
struct alignas(16) Vector {
  unsigned words[4];
};

template <typename T>
__device__ __forceinline__ T number(T x) {
  return x;
}

__device__ __forceinline__ float number(Float16 x) {
  const unsigned magnitude = x.bits & 0x7FFFu;
  const unsigned bits = magnitude < 0x0400u
                            ? __float_as_uint(float(magnitude) * 0x1p-24f)
                            : (magnitude << 13) + (magnitude >= 0x7C00u ? 0x70000000u : 0x38000000u);
  return __uint_as_float(bits | (x.bits & 0x8000u) << 16);
}

// CuPy compiles with -ftz=true, under which a conversion between float and double turns float's
// subnormals into zero. They are whole multiples of 2^-149, and these two convert them as such.
template <typename T>
__device__ __forceinline__ float to_float(T x) {
  return float(x);
}

__device__ __forceinline__ float to_float(double x) {
  if (!(fabs(x) < 0x1p-126)) return float(x);
  const unsigned sign = __double_as_longlong(x) < 0 ? 0x80000000u : 0;
  return __uint_as_float(sign | unsigned(rint(fabs(x) * 0x1p149)));
}

template <typename T>
__device__ __forceinline__ double to_double(T x) {
  return double(x);
}

__device__ __forceinline__ double to_double(float x) {
  const unsigned bits = __float_as_uint(x);
  if (bits & 0x7F800000u) return double(x);
  return double(bits & 0x007FFFFFu) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

// Encode<Out>::from(x) rounds to nearest, ties to even; to 16 bits by way of float, as torch does.
template <typename Out>
struct Encode {
  template <typename T>
  static __device__ __forceinline__ Out from(T x) {
    return Out(x);
  }
};

template <>
struct Encode<float> {
  template <typename T>
  static __device__ __forceinline__ float from(T x) {
    return to_float(x);
  }
};

template <>
struct Encode<double> {
  template <typename T>
  static __device__ __forceinline__ double from(T x) {
    return to_double(x);
  }
};

template <>
struct Encode<Float16> {
  template <typename T>
  static __device__ __forceinline__ Float16 from(T x) {
    const unsigned bits = __float_as_uint(float(x)), magnitude = bits & 0x7FFFFFFFu;
    unsigned half;
    if (magnitude >= 0x47800000u) {  // 2^16 or more
      half = magnitude > 0x7F800000u ? 0x7E00u : 0x7C00u;
    } else if (magnitude < 0x38800000u) {  // subnormal: in 0.5 + x the last place is 2^-24
      half = __float_as_uint(__uint_as_float(magnitude) + 0.5f) - 0x3F000000u;
    } else {  // move the exponent's bias, and round to even
      half = (magnitude - 0x38000000u + 0x0FFFu + (magnitude >> 13 & 1)) >> 13;
    }
    return {(unsigned short)(half | (bits >> 16 & 0x8000u))};
  }
};

template <>
struct Encode<BFloat16> {
  template <typename T>
  static __device__ __forceinline__ BFloat16 from(T x) {
    const unsigned bits = __float_as_uint(to_float(x));
    if ((bits & 0x7FFFFFFFu) > 0x7F800000u) return {0x7FC0};
    return {(unsigned short)((bits + 0x7FFFu + (bits >> 16 & 1)) >> 16)};
  }
};
