// How the narrow convolution cuts planar images into tiles, and moves them into Winograd's domain.
//
// Vectors run along the width, so any channel count fills them. Down the height, F(4, 3) makes four output
// rows from six products where the direct form takes twelve, and its transforms need no shuffles.
#pragma once
#include <algorithm>
#include <type_traits>

#include "runtime/simd.h"

namespace conv {
using namespace simd;

// These mirror the ctypes structures of bindings.py; fastvp/interfaces/conv3x3.py gives their meaning.
struct View {
  void* data;
  int64_t image, channel, row;
};
struct Operand {
  View view, layer_output;
  const float* norm;
  int64_t channels;
  float slope;
};
struct Geometry {
  int64_t height, width, source, target, taps, time_padding, frames, rows, images, dtype, threads;
};
enum Sampling { FULL, NEAREST, STRIDED };

// The interpolation points are 0, +-A, +-B and infinity. These round less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, A2 = A * A, B2 = B * B;
constexpr int POINTS = 6, ROWS = 4;
constexpr double NORM_A = 2.0 * A2 * (A2 - B2), NORM_B = 2.0 * B2 * (B2 - A2);
constexpr double FILTER[POINTS][3] = {
    {1 / (double(A2) * B2), 0, 0},          {1 / NORM_A, A / NORM_A, A2 / NORM_A},
    {1 / NORM_A, -A / NORM_A, A2 / NORM_A}, {1 / NORM_B, B / NORM_B, B2 / NORM_B},
    {1 / NORM_B, -B / NORM_B, B2 / NORM_B}, {0, 0, 1},
};

FASTVP_INLINE void transform_input(const vec* d, float* out, int64_t step) {
  vec even_a = d[4] - B2 * d[2], odd_a = d[3] - B2 * d[1], even_b = d[4] - A2 * d[2],
      odd_b = d[3] - A2 * d[1];
  store(out, A2 * B2 * d[0] - (A2 + B2) * d[2] + d[4]);
  store(out + step, even_a + A * odd_a);
  store(out + 2 * step, even_a - A * odd_a);
  store(out + 3 * step, even_b + B * odd_b);
  store(out + 4 * step, even_b - B * odd_b);
  store(out + 5 * step, A2 * B2 * d[1] - (A2 + B2) * d[3] + d[5]);
}

FASTVP_INLINE void transform_output(const float* products, int64_t step, vec* y) {
  vec m[POINTS];
  for (int p = 0; p < POINTS; ++p) m[p] = load(products + p * step);
  vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = A * odd_a + B * odd_b;
  y[2] = A2 * even_a + B2 * even_b;
  y[3] = A * A2 * odd_a + B * B2 * odd_b + m[5];
}

// The adjoint of transform_output.
FASTVP_INLINE void transform_gradient(const vec* g, float* out, int64_t step) {
  vec even_a = g[0] + A2 * g[2], odd_a = g[1] + A2 * g[3], even_b = g[0] + B2 * g[2],
      odd_b = g[1] + B2 * g[3];
  store(out, g[0]);
  store(out + step, even_a + A * odd_a);
  store(out + 2 * step, even_a - A * odd_a);
  store(out + 3 * step, even_b + B * odd_b);
  store(out + 4 * step, even_b - B * odd_b);
  store(out + 5 * step, g[3]);
}

// Lanes of the pair (a, b), by index.
FASTVP_INLINE vec pick(vec a, vec b, ivec index) {
#if defined(__clang__)
  vec out;
  for (int i = 0; i < LANES; ++i) out[i] = index[i] < LANES ? a[index[i]] : b[index[i] - LANES];
  return out;
#else
  return __builtin_shuffle(a, b, index);
#endif
}

FASTVP_INLINE vec evens(vec a, vec b) { return pick(a, b, lane_ids() * 2); }

FASTVP_INLINE vec pair_sums(vec a, vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Shuffles across the halves of a register are slow, so add within the halves and cross once.
  vec sums = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  return (vec)_mm256_permute4x64_pd((__m256d)sums, 0xd8);
#else
  return evens(a, b) + pick(a, b, lane_ids() * 2 + 1);
#endif
}

FASTVP_INLINE vec leaky(vec v, float slope) { return v > 0 ? v : v * slope; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A segment is one vector wide and four rows high. A tile is a range of segments, in the order of (image, row,
// column), and a run is the part of a tile that lies in one row of segments.
//
// A line of staged input holds a tile's runs, with zeros or the neighbouring pixels at each end of each. Runs are
// a vector apart, unless they are packed: short rows that end within a vector lie one zero apart, to fill it.
constexpr int MOST_VECTORS = 768 / LANES, MOST_RUNS = 192;

struct Tiling {
  int64_t across, high, total, tiles;
  int width, segments,
      line;  // `line` is in floats, and an odd number of vectors, to spread over the cache's sets
  bool packed;

  // Tiles whose products fill up to `vectors` vectors.
  Tiling(const Geometry& g, int vectors)
      : across(ceil_div(g.width, LANES)),
        high(ceil_div(g.height, ROWS)),
        total(g.images * high * across),
        width(g.width) {
    int rows = std::min(vectors * LANES / (width + 1), MOST_RUNS);
    packed = rows * across > vectors;
    segments = packed ? rows * across : vectors;
    tiles = ceil_div(total, segments);
    line = LANES * ((vectors + (packed ? 1 : ceil_div(vectors, across)) + 2) | 1);
  }
};

struct Run {
  int64_t image;  // of the output
  int y, x, segments;
  int first, slot;  // where it starts on a line of products or gradients, and on a line of staged input
};

struct Tile {
  Run runs[MOST_RUNS];
  int slots[MOST_VECTORS + 2];  // where each vector of products has its input
  int run_count = 0, vectors = 0;
  bool packed;

  Tile(const Tiling& t, int64_t index) : packed(t.packed) {
    int64_t at = index * t.segments, end = std::min(at + t.segments, t.total);
    int64_t strip = at / t.across, column = at % t.across, image = strip / t.high, y = strip % t.high;
    for (int first = 0; at < end; column = 0) {
      int count = std::min(t.across - column, end - at), gaps = packed ? 1 : run_count + 1;
      runs[run_count++] = {image, int(y * ROWS), int(column * LANES), count, first, first + gaps * LANES};
      first += packed ? t.width + 1 : count * LANES;
      for (; vectors * LANES < first; ++vectors) slots[vectors] = (vectors + gaps) * LANES;
      at += count;
      if (++y == t.high) y = 0, ++image;
    }
    slots[vectors] = slots[vectors + 1] =
        LANES;  // a partial group of vectors reads real data, and is dropped
  }
};

template <class T> FASTVP_INLINE T* plane(const View& v, int64_t image, int64_t channel) {
  return static_cast<T*>(v.data) + image * v.image + channel * v.channel;
}

// A run is too short for the processor to see a stream in it, so we fetch its place this many channels ahead.
constexpr int AHEAD = 2;

enum Function { IDENTITY, ACTIVATE, CORRECT };

// One channel of one image of an operand, as it lies on the grid.
template <class T, int SAMPLING, int FUNCTION> struct Reader {
  const T *data, *layer_output;
  int64_t row, output_row, ahead, output_ahead;
  int height, width;
  float mean = 0, scale = 1, shift = 0, slope;

  FASTVP_INLINE Reader(const Operand& o, const Geometry& g, int64_t image, int64_t c)
      : data(plane<T>(o.view, image, c)),
        layer_output(FUNCTION == CORRECT ? plane<T>(o.layer_output, image, c) : nullptr),
        row(o.view.row),
        output_row(o.layer_output.row),
        ahead(AHEAD * o.view.channel),
        output_ahead(AHEAD * o.layer_output.channel),
        height(g.height),
        width(g.width),
        slope(o.slope) {
    if (FUNCTION != IDENTITY && o.norm)
      mean = o.norm[c], scale = o.norm[o.channels + c], shift = o.norm[2 * o.channels + c];
  }

  // `count` pixels from (y, x), then zeros.
  template <bool WHOLE> FASTVP_INLINE vec at(int y, int x, int count) const {
    if (y < 0 || y >= height || (SAMPLING == STRIDED && y & 1)) return vec{};
    if (SAMPLING != FULL) y >>= 1, x >>= 1;
    int n = SAMPLING == FULL ? count : (count + 1) / 2;
    auto read = [n](const T* p) { return WHOLE && SAMPLING == FULL ? load(p) : load(p, n); };
    vec v = read(data + y * row + x);
    if (FUNCTION == ACTIVATE) v = leaky((v - mean) * scale + shift, slope);
    if (FUNCTION == CORRECT) v += (read(layer_output + y * output_row + x) - mean) * scale + shift;
    if (SAMPLING != FULL) v = pick(v, v, lane_ids() >> 1);
    if (SAMPLING == STRIDED) v = (lane_ids() & 1) == 0 ? v : vec{};
    return WHOLE ? v : first(v, count);
  }

  template <int N> FASTVP_INLINE void rows(int y, int x, vec* out) const {
    for (int r = N - ROWS; SAMPLING == FULL && r < N; ++r) {
      __builtin_prefetch(data + ahead + (y + r) * row + x);
      if (FUNCTION == CORRECT) __builtin_prefetch(layer_output + output_ahead + (y + r) * output_row + x);
    }
    if (x + LANES <= width) {
#pragma GCC unroll 6
      for (int r = 0; r < N; ++r) out[r] = at<true>(y + r, x, LANES);
    } else {
#pragma GCC unroll 6
      for (int r = 0; r < N; ++r) out[r] = at<false>(y + r, x, width - x);
    }
  }
};

template <class R> struct Tag {
  using type = R;
};

// Calls `body` with the tag of the Reader that suits an operand.
template <class T, class Body> void with_reader(const Operand& o, int64_t sampling, Body body) {
  auto sampled = [&](auto function) {
    constexpr int F = decltype(function)::value;
    if (sampling == FULL) body(Tag<Reader<T, FULL, F>>{});
    else if (sampling == NEAREST) body(Tag<Reader<T, NEAREST, F>>{});
    else body(Tag<Reader<T, STRIDED, F>>{});
  };
  if (o.layer_output.data) sampled(std::integral_constant<int, CORRECT>{});
  else if (o.norm || o.slope != 1) sampled(std::integral_constant<int, ACTIVATE>{});
  else sampled(std::integral_constant<int, IDENTITY>{});
}

// Fills staged[point][tap * channels + channel][line], with `step` floats between points.
template <class R>
void stage_input(const Operand& x, const Geometry& g, const Tile& tile, float* staged, int64_t line,
                 int64_t step) {
  int64_t target_frames = g.frames + 2 * g.time_padding - g.taps + 1, images[MOST_RUNS];
  for (int64_t tap = 0; tap < g.taps; ++tap) {
    for (int r = 0; r < tile.run_count; ++r) {
      int64_t image = tile.runs[r].image;
      if (g.taps > 1) {
        int64_t clip = image / g.rows / target_frames,
                frame = image / g.rows % target_frames + tap - g.time_padding;
        image = frame < 0 || frame >= g.frames ? -1 : (clip * g.frames + frame) * g.rows + image % g.rows;
      }
      images[r] = image;
    }
    for (int64_t c = 0; c < x.channels; ++c) {
      float* out = staged + (tap * x.channels + c) * line;
      for (int r = 0; r < tile.run_count; ++r) {
        const Run run = tile.runs[r];
        const bool absent = images[r] < 0;
        const R reader(x, g, absent ? 0 : images[r], c);
        const int end = run.segments + (!tile.packed || r == tile.run_count - 1);
        for (int s = r ? 0 : -1; s < end; ++s) {
          int column = run.x + s * LANES;
          if (absent || column < 0 || column >= reader.width) {
            for (int p = 0; p < POINTS; ++p) store(out + p * step + run.slot + s * LANES, vec{});
          } else {
            vec d[POINTS];
            reader.template rows<POINTS>(run.y - 1, column, d);
            transform_input(d, out + run.slot + s * LANES, step);
          }
        }
      }
    }
  }
}

// Fills staged[point][channel - start][line] for BLOCK channels, and adds each channel's sum to `sums`.
template <class R, int BLOCK>
void stage_gradient(const Operand& grad, const Geometry& g, const Tile& tile, int64_t start, float* staged,
                    int64_t line, int64_t step, double* sums) {
  for (int64_t c = start; c < std::min(start + BLOCK, grad.channels); ++c) {
    vec total{};
    float* out = staged + (c - start) * line;
    for (int p = 0; tile.packed && p < POINTS; ++p) store(out + p * step + (tile.vectors - 1) * LANES, vec{});
    for (int r = 0; r < tile.run_count; ++r) {
      const Run run = tile.runs[r];
      const R reader(grad, g, run.image, c);
      for (int s = 0; s < run.segments; ++s) {
        vec d[ROWS];
        reader.template rows<ROWS>(run.y, run.x + s * LANES, d);
        total += (d[0] + d[1]) + (d[2] + d[3]);
        transform_gradient(d, out + run.first + s * LANES, step);
      }
    }
    sums[c] += sum(total);
  }
}

}  // namespace conv
