// The CPU's strips: stencil.h over SIMD registers, compiled for a few lengths, and the choice among them.
#pragma once
#include "depthwise/stencil.h"
#include "runtime/simd.h"

namespace cpu_stencil {

using simd::LANES;
using simd::vec;
using stencil::ceil_div;

// A row of taps: where its first input lies from the strip's origin, in floats, and its first tap's index.
struct TapRow {
  int64_t offset, tap;
};

// The rows of taps that read an input, which all the strips of a row or a plane share.
struct Window {
  const TapRow *first, *end;
  int64_t step;  // floats between a strip's inputs, unless they are adjacent vectors
};

FASTVP_INLINE float* floats(vec* vectors) { return reinterpret_cast<float*>(vectors); }

template <bool ADJACENT> FASTVP_INLINE auto line(const float* first, int64_t step) {
  return [=](int n) {
    vec input = simd::load(first + n * (ADJACENT ? LANES : step));
#if defined(__AVX2__)
    asm("" : "+v"(input));  // or GCC loads it again for each product
#endif
    return input;
  };
}

template <int K, int R, bool HALO, bool ADJACENT>
void convolve_strip(const Window& window, const float* origin, const vec* weights, const vec* bias,
                    float* out, int64_t out_step) {
  vec outputs[R];
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) outputs[r] = *bias;
  const int64_t step = window.step;
  for (const TapRow *row = window.first, *end = window.end; row < end; ++row)
    stencil::convolve<K, R, HALO>(outputs, line<ADJACENT>(origin + row->offset, step),
                                  [taps = weights + row->tap](int n) { return taps[n]; });
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) simd::store(out + r * (ADJACENT ? LANES : out_step), outputs[r]);
}

template <int K, int R, bool HALO, bool ADJACENT>
void correlate_strip(const Window& window, const float* origin, const float* saved, int64_t saved_step,
                     vec* totals) {
  vec centre[R];
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) centre[r] = simd::load(saved + r * (ADJACENT ? LANES : saved_step));
  const int64_t step = window.step;
  for (const TapRow *row = window.first, *end = window.end; row < end; ++row) {
    vec sums[K] = {}, *taps = totals + row->tap;
    stencil::correlate<K, R, HALO>(sums, centre, line<ADJACENT>(origin + row->offset, step));
    STENCIL_UNROLL
    for (int n = 0; n < K; ++n) taps[n] += sums[n];
  }
}

constexpr int LONGEST_STRIP = 16;

// The functions for strips of `length` outputs under rows of `taps` taps.
struct Strips {
  int length, taps;
  bool reads_halo;
  decltype(&convolve_strip<1, 1, true, true>) convolve;
  decltype(&correlate_strip<1, 1, true, true>) correlate;
};

// The length that covers the outputs at least cost, counting a strip's overhead as two outputs.
template <bool ADJACENT, int K, int R, int... SHORTER> Strips cheapest(stencil::Outputs outputs, int taps) {
  const auto cost = [&](int length) { return int64_t(outputs.strips_per_phase(length)) * (length + 2); };
  if constexpr (sizeof...(SHORTER) > 0) {
    const Strips other = cheapest<ADJACENT, K, SHORTER...>(outputs, taps);
    if (cost(other.length) < cost(R)) return other;
  }
  constexpr bool POINT = K == 1;  // has no halo to skip, so one form serves
  if (taps == K && outputs.strips_per_phase(R) == 1)
    return {R, K, false, convolve_strip<K, R, POINT, ADJACENT>, correlate_strip<K, R, POINT, ADJACENT>};
  return {R, K, true, convolve_strip<K, R, true, ADJACENT>, correlate_strip<K, R, true, ADJACENT>};
}

template <bool ADJACENT, int K, int... SMALLER> Strips first_dividing(stencil::Outputs outputs, int taps) {
  if constexpr (sizeof...(SMALLER) > 0)
    if (taps % K) return first_dividing<ADJACENT, SMALLER...>(outputs, taps);
  if constexpr (simd::REGISTERS == 32 && LANES > 4)
    return cheapest<ADJACENT, K, LONGEST_STRIP, 11, 8, 6>(outputs, taps);
  else return cheapest<ADJACENT, K, 8, 6>(outputs, taps);
}

// The strips for a filter that has `taps` taps along them.
template <bool ADJACENT> Strips choose_strips(stencil::Outputs outputs, int taps) {
  return first_dividing<ADJACENT, 11, 7, 5, 3, 1>(outputs, taps);
}

}  // namespace cpu_stencil
