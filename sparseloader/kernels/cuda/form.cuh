// What a stored value x, in row i and column j, becomes. kernels/form.py lays out the operands.
//
//   y = 1 if BINARIZE else x
//   y = y * row_factor[i] * column_factor[j]
//   y = log(1 + y) if LOG1P else y
//   y = clip(y * row_scale[i] * column_scale[j] + shift[j], low[j], high[j])
//
// A kernel takes the form as five parameters: flags, row_factor, column_factor, row_scale and
// affine. Each pointer may be null. Real is the type in which the form is worked out.

#include "numbers.cuh"

constexpr int64 BINARIZE = 1;
constexpr int64 LOG1P = 2;

// All that follows the logarithm for one column, so that an entry fetches it at once.
template <typename Real>
struct alignas(16) Affine {
  Real column_scale, shift, low, high;
};

__device__ __forceinline__ float log_one_plus(float x) { return log1pf(x); }
__device__ __forceinline__ double log_one_plus(double x) { return log1p(x); }

// The form of one row. A negative `row` loads nothing, and its entries must not be asked for.
template <typename Real>
struct RowForm {
  const int64 flags;
  const Real* const column_factor;
  const Affine<Real>* const affine;
  const Real before_log, after_log;
  const bool is_identity;

  __device__ __forceinline__ RowForm(int64 flags, const Real* row_factor, const Real* column_factor,
                                     const Real* row_scale, const Affine<Real>* affine, int64 row)
      : flags(flags),
        column_factor(column_factor),
        affine(affine),
        before_log(row_factor && row >= 0 ? row_factor[row] : Real(1)),
        after_log(row_scale && row >= 0 ? row_scale[row] : Real(1)),
        is_identity(!(flags || row_factor || column_factor || row_scale || affine)) {}

  template <typename Out, typename Value>
  __device__ __forceinline__ Out apply(int column, Value value) const {
    const auto x = number(value);
    // Straight to the output's type, so that large integers stay exact.
    if (is_identity) return Encode<Out>::from(x);
    Real y = (flags & BINARIZE ? Real(1) : Encode<Real>::from(x)) * before_log;
    if (column_factor) y *= column_factor[column];
    if (flags & LOG1P) y = log_one_plus(y);
    y *= after_log;
    if (affine) {
      const Affine<Real> f = affine[column];
      y = y * f.column_scale + f.shift;
      y = y < f.low ? f.low : y > f.high ? f.high : y;  // comparisons, so that NaN stays NaN
    }
    return Encode<Out>::from(y);
  }
};
