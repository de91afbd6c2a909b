// A GPU thread's V channels: their loads, stores and conversions. NVRTC has no headers, so none is used.
#pragma once
#include "depthwise/stencil.h"

namespace gpu {

using stencil::ceil_div;
using stencil::least;
using stencil::most;

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

// Conversions of two 16-bit numbers in one word, the first in the low half.
STENCIL_INLINE float widen(unsigned word, int half, bf16) {
  return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}

STENCIL_INLINE unsigned narrow(float low, float high, bf16) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0u;
  };
  return round(low) | round(high) << 16;
#endif
}

#if defined(__CUDA_ARCH__)
STENCIL_INLINE float widen(unsigned word, int half, f16) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * half)));
  return value;
}

STENCIL_INLINE unsigned narrow(float low, float high, f16) {
  unsigned word;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word;
}
#else
float widen(unsigned word, int half, f16);  // a host that runs this file brings its own
unsigned narrow(float low, float high, f16);
#endif

// The unit of one load or store.
template <int BYTES> struct alignas(BYTES) Bits {
  unsigned words[BYTES / 4];
};
template <> struct Bits<2> {
  unsigned short words[1];
};

template <int V> struct alignas(4 * V) Vec {
  float lanes[V];

  STENCIL_INLINE void operator+=(const Vec& other) {
    STENCIL_UNROLL
    for (int v = 0; v < V; ++v) lanes[v] += other.lanes[v];
  }
  STENCIL_INLINE Vec operator*(Vec other) const {
    STENCIL_UNROLL
    for (int v = 0; v < V; ++v) other.lanes[v] *= lanes[v];
    return other;
  }
};

template <int V, class T> STENCIL_INLINE Bits<V * sizeof(T)> fetch(const T* at, bool inside) {
  Bits<V * sizeof(T)> bits = {};
  if (inside) bits = *reinterpret_cast<const Bits<V * sizeof(T)>*>(at);
  return bits;
}

template <int V, class T> STENCIL_INLINE void put(T* at, Bits<V * sizeof(T)> bits) {
  *reinterpret_cast<Bits<V * sizeof(T)>*>(at) = bits;
}

template <int V, class T> STENCIL_INLINE Vec<V> load(const T* at, bool inside) {
  const auto bits = fetch<V>(at, inside);
  Vec<V> value;
  STENCIL_UNROLL
  for (int v = 0; v < V; ++v) {
    if constexpr (sizeof(T) == 4) value.lanes[v] = __uint_as_float(bits.words[v]);
    else value.lanes[v] = widen(bits.words[v / 2], v % 2, T{});
  }
  return value;
}

template <int V, class T> STENCIL_INLINE void store(T* at, const Vec<V>& value) {
  Bits<V * sizeof(T)> bits;
  STENCIL_UNROLL
  for (int v = 0; v < V; v += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4) bits.words[v] = __float_as_uint(value.lanes[v]);
    else bits.words[v / 2] = narrow(value.lanes[v], value.lanes[least(v + 1, V - 1)], T{});
  }
  put<V>(at, bits);
}

}  // namespace gpu
