// One vector of floats for AVX-512, AVX2 or any other target of GCC and Clang, with its loads and stores.
// Tensors hold float, bf16 or f16; arithmetic is always in float.
#pragma once
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define FASTVP_INLINE inline __attribute__((always_inline))
#define FASTVP_EXPORT extern "C" __attribute__((visibility("default")))

namespace simd {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };

// The codes by which Python names a tensor's dtype.
enum Dtype { FLOAT32 = 0, BFLOAT16 = 1, FLOAT16 = 2 };

// Calls `body` with a value of the element type that `dtype` names.
template <class Body> inline void with_dtype(int64_t dtype, Body body) {
  if (dtype == FLOAT32) body(float{});
  else if (dtype == BFLOAT16) body(bf16{});
  else body(f16{});
}

FASTVP_INLINE vec splat(float x) { return x - vec{}; }

FASTVP_INLINE ivec lane_ids() {
  ivec ids;
  for (int i = 0; i < LANES; ++i) ids[i] = i;
  return ids;
}

// `v` with zeros from lane n on.
FASTVP_INLINE vec first(vec v, int n) { return lane_ids() < n ? v : vec{}; }

FASTVP_INLINE float sum(vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#else
  for (int half = LANES / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) v[i] += v[i + half];
  return v[0];
#endif
}

FASTVP_INLINE vec widen(hvec h, bf16) { return (vec)(__builtin_convertvector(h, uvec) << 16); }

FASTVP_INLINE hvec narrow(vec v, bf16) {
  uvec bits = (uvec)v, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : uvec{} + 0x7fc0, hvec);
}

FASTVP_INLINE vec widen(hvec h, f16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)h);
#elif defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  uvec bits = __builtin_convertvector(h, uvec), size = (bits & 0x7fff) << 13;
  uvec value = size >= 0x0f800000 ? size | 0x7f800000 : (uvec)((vec)size * 0x1p112f);
  return (vec)(value | (bits & 0x8000) << 16);
#endif
}

FASTVP_INLINE hvec narrow(vec v, f16) {
#if defined(__AVX512F__)
  return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  uvec bits = (uvec)v, size = bits & 0x7fffffff;
  uvec normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
  uvec tiny = (uvec)((vec)size + 0.5f) - 0x3f000000;  // the addition rounds to a multiple of 2^-24
  uvec value = size < 0x38800000 ? tiny : normal;
  value = size >= 0x47800000 ? uvec{} + 0x7c00 : value;
  value = size > 0x7f800000 ? uvec{} + 0x7e00 : value;
  return __builtin_convertvector(value | (bits >> 16 & 0x8000), hvec);
#endif
}

FASTVP_INLINE vec load(const float* p) {
  vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class Half> FASTVP_INLINE vec load(const Half* p) {
  hvec h;
  std::memcpy(&h, p, sizeof h);
  return widen(h, Half{});
}

FASTVP_INLINE void store(float* p, vec v) { std::memcpy(p, &v, sizeof v); }

template <class Half> FASTVP_INLINE void store(Half* p, vec v) {
  hvec h = narrow(v, Half{});
  std::memcpy(p, &h, sizeof h);
}

// The forms with a count touch the first n elements only, for 0 <= n <= LANES. Other lanes load as zero.
#if defined(__AVX512F__)
FASTVP_INLINE __mmask16 mask(int n) { return (1u << n) - 1; }
FASTVP_INLINE vec load(const float* p, int n) { return _mm512_maskz_loadu_ps(mask(n), p); }
FASTVP_INLINE void store(float* p, vec v, int n) { _mm512_mask_storeu_ps(p, mask(n), v); }

template <class Half> FASTVP_INLINE vec load(const Half* p, int n) {
  return widen((hvec)_mm256_maskz_loadu_epi16(mask(n), p), Half{});
}

template <class Half> FASTVP_INLINE void store(Half* p, vec v, int n) {
  _mm256_mask_storeu_epi16(p, mask(n), (__m256i)narrow(v, Half{}));
}
#else
template <class T> FASTVP_INLINE vec load(const T* p, int n) {
  if (n == LANES) return load(p);
  T part[LANES] = {};
  std::memcpy(part, p, n * sizeof(T));
  return load(part);
}

template <class T> FASTVP_INLINE void store(T* p, vec v, int n) {
  if (n == LANES) return store(p, v);
  T part[LANES];
  store(part, v);
  std::memcpy(p, part, n * sizeof(T));
}
#endif

}  // namespace simd
