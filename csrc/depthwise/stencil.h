// The depthwise stencil, for CUDA and the CPU alike.
//
// Tile: a strip of R outputs along one axis, a dilation apart, each a `Vec` held in registers. A `Vec` is a
// SIMD register on the CPU, and a thread's few channels on the GPU.
// Loop: over the filter's rows of K taps along that axis. A row reads R + K - 1 inputs for R * K products.
// Why: a depthwise filter has no sum over channels, so only reuse in registers keeps it from waiting on loads.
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

// The taps first, first + step, ... before end.
struct Span {
  int first, end, step;
};

// What the filter reads along one of T, H and W.
//
// The inputs lie `up` apart on a grid, with zeros between them, and the outputs lie `down` apart. A strided
// convolution has `down` above 1 and a transposed one `up`; swapping the two gives the input's gradient.
// At most one of `dilation`, `up` and `down` is above 1.
struct Axis {
  int inputs, taps, dilation, up, down;

  // The place on the grid under a tap, for the output `at`.
  STENCIL_INLINE int place(int at, int tap) const { return at * down + (tap - taps / 2) * dilation; }
  // Whether that place is an input's or the padding's, and not a zero between two of them.
  STENCIL_INLINE bool aligned(int at, int tap) const { return place(at, tap) % up == 0; }
  // The input under an aligned tap. It is out of range in the padding.
  STENCIL_INLINE int source(int at, int tap) const { return place(at, tap) / up; }
  STENCIL_INLINE bool holds(int input) const { return unsigned(input) < unsigned(inputs); }
  STENCIL_INLINE bool reads(int at, int tap) const { return aligned(at, tap) && holds(source(at, tap)); }

  // The taps that read an input, for the output `at`.
  STENCIL_INLINE Span inside(int at) const {
    const int first = most(0, taps / 2 - at * down / dilation);
    const int end = least(taps, taps / 2 + ceil_div((inputs - 1) * up + 1 - at * down, dilation));
    return {first + (up - place(at, first) % up) % up, end, up};
  }
};

// The outputs along one axis, cut into strips. Those a `spacing` apart form a phase, which is cut on its own.
struct Outputs {
  int size, spacing;

  STENCIL_INLINE bool holds(int at) const { return at < size; }
  // How many of at, at + spacing, ... lie before the end.
  STENCIL_INLINE int remaining(int at) const { return ceil_div(size - at, spacing); }
  STENCIL_INLINE int strips_per_phase(int length) const { return ceil_div(remaining(0), length); }
  STENCIL_INLINE int strips(int length) const { return least(spacing, size) * strips_per_phase(length); }
  // A strip's first output. That of a short phase's last strip may lie past the end.
  STENCIL_INLINE int start(int strip, int length) const {
    return strip / strips_per_phase(length) + strip % strips_per_phase(length) * length * spacing;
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

// Calls `body(i, j)` for each pair of taps on the two axes across the strip.
template <class Body> STENCIL_INLINE void for_taps(Span a, Span b, Body body) {
  for (int i = a.first; i < a.end; i += a.step)
    for (int j = b.first; j < b.end; j += b.step) body(i, j);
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
