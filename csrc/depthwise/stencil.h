// The depthwise stencil, for CUDA and the CPU alike.
//
// The unit of work is a strip: R outputs along one axis, a dilation apart, for one vector of channels. A row
// of K taps then reads R + K - 1 inputs, each once, whatever the dilation. `Vec` is a SIMD register on the
// CPU and a thread's one or two channels on the GPU. The two differ in where a strip's inputs come from, and
// in how strips are dealt to threads.
#pragma once

#if defined(__CUDACC_RTC__)
#define STENCIL_INLINE __forceinline__
#define STENCIL_UNROLL _Pragma("unroll")
#else
#define STENCIL_INLINE inline __attribute__((always_inline))
#define STENCIL_UNROLL _Pragma("GCC unroll 64")
#endif

namespace stencil {

template <class T> STENCIL_INLINE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> STENCIL_INLINE constexpr T most(T a, T b) { return a < b ? b : a; }
template <class T> STENCIL_INLINE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

struct Span {
  int first, end;
};

// One of T, H and W, with the filter's extent along it.
struct Axis {
  int size, taps, dilation;

  // The position that a tap reads for the output at `at`.
  STENCIL_INLINE int source(int at, int tap) const { return at + (tap - taps / 2) * dilation; }
  STENCIL_INLINE bool holds(int at) const { return unsigned(at) < unsigned(size); }
  // How many of at, at + dilation, ... lie before the end.
  STENCIL_INLINE int remaining(int at) const { return ceil_div(size - at, dilation); }
  // The taps that do not read padding, for the output at `at`.
  STENCIL_INLINE Span inside(int at) const {
    return {most(0, taps / 2 - at / dilation), least(taps, taps / 2 + remaining(at))};
  }

  // Positions a dilation apart form a phase, and each phase is cut into strips of `length`.
  STENCIL_INLINE int pieces(int length) const { return ceil_div(remaining(0), length); }
  STENCIL_INLINE int strips(int length) const { return least(dilation, size) * pieces(length); }
  // A strip's first position. That of a short phase's last strip may lie past the end.
  STENCIL_INLINE int start(int strip, int length) const {
    return strip / pieces(length) + strip % pieces(length) * length * dilation;
  }
};

// Calls `meet(r, k, input)` for output r and tap k of a row, where `line(j)` is the input with j = r + k.
// Without HALO the strip is a whole phase, so the inputs beyond its ends are padding and are skipped.
template <int K, int R, bool HALO, class Line, class Meet> STENCIL_INLINE void slide(Line line, Meet meet) {
  constexpr int SKIP = HALO ? 0 : K / 2;
  STENCIL_UNROLL
  for (int j = SKIP; j < R + K - 1 - SKIP; ++j) {
    const auto input = line(j);
    STENCIL_UNROLL
    for (int k = 0; k < K; ++k)
      if (j - k >= 0 && j - k < R) meet(j - k, k, input);
  }
}

// Calls `row(i, j, k)` for each row of K taps that starts at tap (i, j, k). K divides `taps`.
template <int K, class Row> STENCIL_INLINE void for_rows(Span a, Span b, int taps, Row row) {
  for (int i = a.first; i < a.end; ++i)
    for (int j = b.first; j < b.end; ++j)
      for (int k = 0; k < taps; k += K) row(i, j, k);
}

// Adds a row of taps to a strip's outputs. With the filter reversed, this is the input's gradient too.
template <int K, int R, bool HALO, class Vec, class Line, class Weight>
STENCIL_INLINE void convolve(Vec (&outputs)[R], Line line, Weight weight) {
  Vec weights[K];
  STENCIL_UNROLL
  for (int k = 0; k < K; ++k) weights[k] = weight(k);
  slide<K, R, HALO>(line, [&](int r, int k, Vec input) { outputs[r] += input * weights[k]; });
}

// Adds a strip to the gradient of a row of taps. `centre` is zero past the end of the axis.
template <int K, int R, bool HALO, class Vec, class Line>
STENCIL_INLINE void correlate(Vec (&sums)[K], const Vec (&centre)[R], Line line) {
  slide<K, R, HALO>(line, [&](int r, int k, Vec input) { sums[k] += input * centre[r]; });
}

}  // namespace stencil
