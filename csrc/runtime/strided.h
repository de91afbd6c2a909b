// A tensor with any strides, and access to its single elements as floats.
#pragma once

#include "runtime/simd.h"

namespace simd {

// Strides count elements. A tensor of fewer than five axes leaves the last ones unused.
struct Strided {
  void* data;
  int64_t stride[5];

  template <class T> T* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
};

FASTVP_INLINE float read(const float* p) { return *p; }
template <class Half> FASTVP_INLINE float read(const Half* p) { return widen(hvec{p->bits}, Half{})[0]; }

FASTVP_INLINE void write(float* p, float x) { *p = x; }
template <class Half> FASTVP_INLINE void write(Half* p, float x) { p->bits = narrow(splat(x), Half{})[0]; }

}  // namespace simd
