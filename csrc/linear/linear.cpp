// A float32 matrix product with the epilogues of linear layers, forward and backward.
//
// Tile: ROWS x PANEL of the result, in registers. Loop: over the inner dimension, against a block of b that is
// packed to stay in the cache. Why: the bias, ReLU, residual and ReLU's derivative then cost no pass of their own.
#include <algorithm>
#include <memory>

#include "runtime/guard.h"
#include "runtime/simd.h"

using namespace simd;

namespace {

// Mirrors `_Call` in bindings.py. One stride of `a`, and one of `b`, is 1; the other tensors are contiguous.
struct Call {
  const float *a, *b, *bias, *addend, *gate;
  float *out, *sums;
  int64_t m, n, k, a_row, a_col, b_row, b_col, relu, splits, threads;
};

// A register tile is ROWS x PANEL. DEPTH x WIDTH of b is packed to stay in L2, and every row passes over it.
constexpr int ROWS = 6, VECTORS = REGISTERS / 8, PANEL = VECTORS * LANES, DEPTH = 320, WIDTH = 256;
// A column-major `a` is copied BAND rows at a time, at a pitch that spreads them over the cache's sets.
constexpr int BAND = 96, PITCH = BAND + 16, TALLEST = 2048;

struct alignas(64) Scratch {
  float b[DEPTH * WIDTH], a[DEPTH * PITCH];
};

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

FASTVP_INLINE int lanes(int64_t left) { return std::clamp<int64_t>(left, 0, LANES); }

// Packs depth x width of b as panels of DEPTH x PANEL, with zeros to the end of the last vector.
void pack_b(const Call& call, const float* b, int depth, int width, float* packed) {
  auto at = [&](int k, int j) { return packed + j / PANEL * PANEL * DEPTH + k * PANEL + j % PANEL; };
  const int64_t b_row = call.b_row, b_col = call.b_col;
  if (b_col == 1) {
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < width; j += LANES) {
        __builtin_prefetch(b + (k + 8) * b_row + j);
        store(at(k, j), load(b + k * b_row + j, lanes(width - j)));
      }
    return;
  }
  for (int j = 0; j < width; j += LANES)
    for (int k = 0; k < depth; k += LANES) {
      vec v[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) {
        __builtin_prefetch(b + (j + i + LANES) * b_col + k, 0, 2);
        v[i] = j + i < width ? load(b + (j + i) * b_col + k, lanes(depth - k)) : vec{};
      }
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) store(at(k + i, j), v[i]);
    }
}

// Copies height x depth of a column-major `a`. Adds each row's sum to `sums`, if given.
void pack_a(const float* a, int64_t a_col, int height, int depth, float* packed, float* sums, bool first) {
  for (int k = 0; k < depth; ++k)
    for (int i = 0; i < height; i += LANES)
      store(packed + k * PITCH + i, load(a + k * a_col + i, lanes(height - i)));
  for (int i = 0; sums && i < height; i += LANES) {
    vec total = {};
    for (int k = 0; k < depth; ++k) total += load(packed + k * PITCH + i);
    store(sums + i, first ? total : total + load(sums + i, lanes(height - i)), lanes(height - i));
  }
}

// One register tile's share of one block of the sum.
struct Tile {
  const float *a, *b, *bias, *start, *gate;  // `start` is added: the addend, or the earlier blocks' sum
  float* out;
  const float* ahead;  // memory that later tiles read, fetched one step a term
  int64_t a_row, a_col, n, ahead_step;
  int height, width, depth;
  bool relu;
};

template <int N> void multiply(const Tile& tile) {
  const Tile t = tile;
  int64_t rows[ROWS];
  for (int i = 0; i < ROWS; ++i) {
    rows[i] = std::min(i, t.height - 1) * t.a_row;
    for (int j = 0; j < N * LANES; j += 16) {
      __builtin_prefetch(t.out + i * t.n + j, 1, 2);
      if (t.gate) __builtin_prefetch(t.gate + i * t.n + j, 0, 2);
      if (t.start && t.start != t.out) __builtin_prefetch(t.start + i * t.n + j, 0, 2);
    }
  }
  vec sum[ROWS][N] = {};
  const float *a = t.a, *ahead = t.ahead;
  for (const float *b = t.b, *end = b + t.depth * PANEL; b < end; b += PANEL, a += t.a_col) {
    __builtin_prefetch(ahead, 0, 2);
    ahead += t.ahead_step;
    vec terms[N];
#pragma GCC unroll 4
    for (int j = 0; j < N; ++j) terms[j] = load(b + j * LANES);
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; ++i) {
      vec factor = splat(a[rows[i]]);
#pragma GCC unroll 4
      for (int j = 0; j < N; ++j) sum[i][j] += factor * terms[j];
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; ++i) {
    if (i >= t.height) break;
#pragma GCC unroll 4
    for (int j = 0; j < N; ++j) {
      const int n = j + 1 < N ? LANES : t.width - j * LANES;
      const int64_t at = i * t.n + j * LANES;
      vec v = sum[i][j];
      if (t.start) v += load(t.start + at, n);
      if (t.bias) v += load(t.bias + j * LANES, n);
      if (t.relu) v = v < 0.0f ? vec{} : v;
      if (t.gate) v = load(t.gate + at, n) <= 0.0f ? vec{} : v;
      store(t.out + at, v, n);
    }
  }
}

template <int N = VECTORS> FASTVP_INLINE void multiply_any(const Tile& tile) {
  if constexpr (N > 1)
    if (tile.width <= (N - 1) * LANES) return multiply_any<N - 1>(tile);
  multiply<N>(tile);
}

struct Range {
  int64_t begin, end;
};

// Part `index` of `parts` nearly equal ones, cut at multiples of `unit`.
Range part(int64_t size, int64_t index, int64_t parts, int64_t unit) {
  int64_t units = ceil_div(size, unit);
  return {units * index / parts * unit, std::min(size, units * (index + 1) / parts * unit)};
}

// Adds one block of terms to a block of the result.
void add_block(const Call& call, int64_t split, Range rows, Range columns, Range terms, bool first,
               bool last) {
  static thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new Scratch);
  const int width = columns.end - columns.begin, depth = terms.end - terms.begin;
  pack_b(call, call.b + terms.begin * call.b_row + columns.begin * call.b_col, depth, width, scratch->b);
  const bool copied = call.a_col != 1 || call.sums;
  Tile t;
  t.a_row = copied ? 1 : call.a_row, t.a_col = copied ? PITCH : 1, t.ahead_step = call.a_col;
  t.n = call.n, t.depth = depth, t.relu = last && call.relu;
  for (int64_t band = rows.begin; band < rows.end; band += BAND) {
    const int height = std::min<int64_t>(BAND, rows.end - band);
    const float* a = call.a + band * call.a_row + terms.begin * call.a_col;
    float* sums = call.sums && columns.begin == 0 ? call.sums + split * call.m + band : nullptr;
    if (copied) pack_a(a, call.a_col, height, depth, scratch->a, sums, first);
    for (int i = 0; i < height; i += ROWS) {
      t.a = (copied ? scratch->a : a) + i * t.a_row;
      t.height = std::min(ROWS, height - i);
      if (!copied)
        for (int r = ROWS; r < 2 * ROWS; ++r)
          for (int k = 0; k < std::min(depth, 64); k += 16) __builtin_prefetch(t.a + r * t.a_row + k, 0, 2);
      for (int j = 0; j < width; j += PANEL) {
        const int64_t at = (band + i) * call.n + columns.begin + j;
        t.b = scratch->b + j * DEPTH, t.width = std::min(PANEL, width - j);
        t.out = call.out + split * call.m * call.n + at;
        t.start = !first ? t.out : call.addend ? call.addend + at : nullptr;
        t.bias = last && call.bias ? call.bias + columns.begin + j : nullptr;
        t.gate = last && call.gate ? call.gate + at : nullptr;
        t.ahead = a + (copied ? BAND + i : i + ROWS + j / PANEL % ROWS) * call.a_row;
        multiply_any(t);
      }
    }
  }
}

// Threads share out the result, and never one element's sum, so their number does not change the bits.
void multiply_all(const Call& call) {
  const int64_t threads = call.m * call.n * call.k < 1 << 19 ? 1 : call.threads;
  const int64_t across = ceil_div(call.n, WIDTH), strips = ceil_div(call.m, ROWS);
  int64_t down = ceil_div(call.m, TALLEST);
  auto tasks = [&] { return across * down * call.splits; };
  while (down < strips && 10 * tasks() < 9 * ceil_div(tasks(), threads) * threads) ++down;
  parallel_for<Schedule::ON_DEMAND>(tasks(), threads, [&](int64_t task) {
    const int64_t split = task / across / down;
    const Range rows = part(call.m, task / across % down, down, ROWS);
    const Range columns = part(call.n, task % across, across, PANEL);
    const int64_t blocks = ceil_div(call.k, DEPTH * call.splits);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range terms = part(call.k, split * blocks + block, call.splits * blocks, LANES);
      add_block(call, split, rows, columns, terms, block == 0, block + 1 == blocks);
    }
  });
}

}  // namespace

FASTVP_EXPORT int gemm(const Call& call) {
  return guarded([&] { multiply_all(call); });
}
