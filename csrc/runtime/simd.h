// One vector of floats for AVX-512, AVX2 or any other target of GCC and Clang, with its loads and stores.
// Tensors hold float, bf16 or f16; arithmetic is always in float.
#pragma once
#include <cstdint>
#include <cstring>
#include <utility>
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

struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};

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

FASTVP_INLINE vec widen(hvec h, bf16) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would convert each half on its own
  return (vec)((uvec)_mm256_cvtepu16_epi32((__m128i)h) << 16);
#else
  return (vec)(__builtin_convertvector(h, uvec) << 16);
#endif
}

FASTVP_INLINE hvec narrow(vec v, bf16) {
  uvec bits = (uvec)v, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  rounded = v == v ? rounded : uvec{} + 0x7fc0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i words = (__m256i)rounded;
  return (hvec)_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
  return __builtin_convertvector(rounded, hvec);
#endif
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
#elif defined(__AVX2__)
FASTVP_INLINE vec load(const float* p, int n) {
  return n == LANES ? load(p) : (vec)_mm256_maskload_ps(p, (__m256i)(lane_ids() < n));
}

template <class Half> FASTVP_INLINE vec load(const Half* p, int n) {
  if (n == LANES) return load(p);
  const __m128i pairs = _mm_cmplt_epi32(_mm_setr_epi32(0, 1, 2, 3), _mm_set1_epi32(n / 2));
  hvec h = (hvec)_mm_maskload_epi32(reinterpret_cast<const int*>(p), pairs);
  if (n % 2) h = hvec{0, 1, 2, 3, 4, 5, 6, 7} == uint16_t(n - 1) ? hvec{} + p[n - 1].bits : h;
  return widen(h, Half{});
}

// Stores the first `bytes` of `v`, an even number below 16. A masked store takes tens of cycles on AMD.
FASTVP_INLINE void store_bytes(void* to, __m128i v, int bytes) {
  char* p = static_cast<char*>(to);
  if (bytes & 8) std::memcpy(p, &v, 8), v = _mm_srli_si128(v, 8), p += 8;
  if (bytes & 4) std::memcpy(p, &v, 4), v = _mm_srli_si128(v, 4), p += 4;
  if (bytes & 2) std::memcpy(p, &v, 2);
}

FASTVP_INLINE void store(float* p, vec v, int n) {
  if (n == LANES) return store(p, v);
  __m128 half = _mm256_castps256_ps128(v);
  if (n & 4) _mm_storeu_ps(p, half), half = _mm256_extractf128_ps(v, 1), p += 4;
  store_bytes(p, (__m128i)half, n % 4 * sizeof(float));
}

template <class Half> FASTVP_INLINE void store(Half* p, vec v, int n) {
  if (n == LANES) return store(p, v);
  store_bytes(p, (__m128i)narrow(v, Half{}), n * sizeof(Half));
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

// Interleaves half of the lanes of a and b, from lane FROM on, within each block of BLOCK lanes.
template <int BLOCK, int FROM, int... I>
FASTVP_INLINE vec zip(vec a, vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (I / BLOCK * BLOCK + FROM + I % BLOCK / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, ivec{(I / BLOCK * BLOCK + FROM + I % BLOCK / 2 + I % 2 * LANES)...});
#endif
}

// Transposes each BLOCK x BLOCK square of BLOCK vectors.
template <int BLOCK, int STEP = 1> FASTVP_INLINE void transpose_blocks(vec* rows) {
  if constexpr (STEP < BLOCK) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
    vec next[BLOCK];
#pragma GCC unroll 16
    for (int i = 0; i < BLOCK / 2; ++i) {
      next[2 * i] = zip<BLOCK, 0>(rows[i], rows[i + BLOCK / 2], lanes);
      next[2 * i + 1] = zip<BLOCK, BLOCK / 2>(rows[i], rows[i + BLOCK / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < BLOCK; ++i) rows[i] = next[i];
    transpose_blocks<BLOCK, 2 * STEP>(rows);
  }
}

FASTVP_INLINE void transpose(vec (&tile)[LANES]) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // only shuffles within a half take one instruction
  transpose_blocks<4>(tile);
  transpose_blocks<4>(tile + 4);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const vec top = tile[i], bottom = tile[i + 4];
    tile[i] = _mm256_permute2f128_ps(top, bottom, 0x20),
    tile[i + 4] = _mm256_permute2f128_ps(top, bottom, 0x31);
  }
#else
  transpose_blocks<LANES>(tile);
#endif
}

}  // namespace simd
