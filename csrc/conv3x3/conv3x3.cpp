// The narrow 3x3 convolution of fastvp/interfaces/conv3x3.py, and its weight gradient, on planar images.
// Each thread takes a fixed range of tiles, so a given number of threads always gives the same bits.
#include <type_traits>
#include <vector>

#include "conv3x3/tiles.h"
#include "runtime/guard.h"

namespace conv {

enum Ending { ACTIVATION, RESIDUAL, MOMENTS, GATE };  // the kinds of epilogue
struct Epilogue {
  int64_t ending;
  const float* bias;
  View residual, shortcut;
  Operand gate;
  double* sums;
  float alpha, slope, beta;
};

// The registers hold BLOCK output channels by three vectors, or by three taps.
constexpr int BLOCK = REGISTERS / 4, GROUP = 3;
// This many blocks take their turn over the same input, while it is in the first-level cache.
constexpr int BATCH = 16 / BLOCK;
constexpr int FORWARD_VECTORS = MOST_VECTORS / 4, PRODUCT_LINE = (FORWARD_VECTORS + 1) * LANES;
constexpr int GRADIENT_LINE = (MOST_VECTORS + 1) * LANES;
// The staged input should stay in the second-level cache, beside what streams through it.
constexpr int64_t STAGED_BYTES = 400 << 10;

inline int tile_vectors(int64_t depth, int most) {
  return std::clamp<int64_t>(STAGED_BYTES / (POINTS * depth * sizeof(vec)) / GROUP * GROUP, GROUP, most);
}

// Uninitialised floats, aligned as vectors.
struct Scratch {
  vec* data;
  explicit Scratch(int64_t floats) : data(new vec[floats / LANES]) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { delete[] data; }
  float* at(int64_t offset) const { return reinterpret_cast<float*>(data) + offset; }
};

// The distance between points: an odd number of vectors, like a line.
inline int64_t point_step(int64_t lines, int64_t line) { return lines * line | LANES; }

// Cuts the tiles into one range a thread, and calls body(part, begin, end) for each.
template <class Body> void in_parallel(int parts, int threads, int64_t tiles, Body body) {
  parallel_for(parts, parts > 1 ? threads : 1,
               [&](int64_t part) { body(part, tiles * part / parts, tiles * (part + 1) / parts); });
}

// sum += a * b, from registers and in the written order. AVX2's sixteen registers are just enough for the loops
// below, and GCC would otherwise load the same unaligned vector again for each product.
FASTVP_INLINE void multiply_add(vec& sum, vec a, vec b) {
#if defined(__AVX2__) && defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// products[channel][vector] = the sum over depth and the three columns, at one point, for GROUP vectors.
__attribute__((noinline)) static void multiply(const float* staged, int64_t line, const int* slots,
                                               const float* filters, int64_t depth, float* products) {
  vec acc[BLOCK][GROUP] = {};
  const float* in[GROUP];
  for (int s = 0; s < GROUP; ++s) in[s] = staged + slots[s] - 1;
  for (int64_t at = 0; at < depth * line; at += line) {
#pragma GCC unroll 3
    for (int column = 0; column < 3; ++column, filters += BLOCK) {
      vec x[GROUP];
#pragma GCC unroll 3
      for (int s = 0; s < GROUP; ++s) x[s] = load(in[s] + at + column);
#pragma GCC unroll 8
      for (int c = 0; c < BLOCK; ++c) {
        vec w = splat(filters[c]);
#pragma GCC unroll 3
        for (int s = 0; s < GROUP; ++s) multiply_add(acc[c][s], w, x[s]);
      }
    }
  }
#pragma GCC unroll 8
  for (int c = 0; c < BLOCK; ++c)
#pragma GCC unroll 3
    for (int s = 0; s < GROUP; ++s) store(products + c * PRODUCT_LINE + s * LANES, acc[c][s]);
}

// Turns one channel's products into rows, and applies the epilogue.
template <class T, int SAMPLING, int ENDING>
void finish(const Geometry& g, const Tile& tile, const float* products, int64_t step, const Operand& out,
            const Epilogue& e, int64_t c, double* sums) {
  const int height = g.height, width = g.width;
  const float bias = e.bias ? e.bias[c] : 0, alpha = e.alpha, slope = e.slope, beta = e.beta;
  const float* norm = e.gate.norm;
  const float mean = norm ? norm[c] : 0, scale = norm ? norm[out.channels + c] : 1;
  const float shift = norm ? norm[2 * out.channels + c] : 0, gate_slope = e.gate.slope;
  const View views[] = {out.view, e.residual, e.shortcut, e.gate.view};
  vec first_sum{}, second_sum{};
  float pivot = 0;  // sums about one of the values keep a small variance beside a large mean
  int64_t count = 0;
  for (int r = 0; r < tile.run_count; ++r) {
    const Run run = tile.runs[r];
    const int high = std::min(ROWS, height - run.y), rows = SAMPLING == FULL ? high : (high + 1) / 2;
    T* at[4];
    for (int v = 0; v < 4; ++v)
      at[v] = views[v].data ? plane<T>(views[v], run.image, c) + (run.y >> (SAMPLING != FULL)) * views[v].row
                            : nullptr;
    for (int s = 0; s < run.segments; ++s) {
      int x = run.x + s * LANES, n = std::min(LANES, width - x);
      vec y[ROWS];
      transform_output(products + run.first + s * LANES, step, y);
      if (SAMPLING != FULL) {
        for (int i = 0; i < 2; ++i) {
          vec pair = first(2 * i + 1 < high ? y[2 * i] + y[2 * i + 1] : y[2 * i], n);
          y[i] = SAMPLING == NEAREST ? pair_sums(pair, pair) : evens(y[2 * i], y[2 * i]);
        }
        x >>= 1, n = (n + 1) / 2;
      }
#pragma GCC unroll 4
      for (int i = 0; i < ROWS; ++i) {
        if (i >= rows) break;
        auto read = [&](int v) { return load(at[v] + i * views[v].row + x, n); };
        auto fetch = [&](int v) {
          __builtin_prefetch(at[v] + AHEAD * views[v].channel + i * views[v].row + x);
        };
        fetch(0);
        if (ENDING == GATE) fetch(3);
        vec v = y[i];
        if (ENDING == GATE) {
          vec centred = read(3) - mean;
          v = first(centred * scale + shift > 0 ? v : v * gate_slope, n);
          first_sum += v, second_sum += v * centred;
          v *= scale;
        } else if (ENDING == ACTIVATION) {
          v = leaky(v + bias, slope);
        } else {
          v = (v + bias) * alpha;
          if (at[1]) v += beta * read(1);
          if (ENDING == RESIDUAL && at[2]) v += read(2);
        }
        store(at[0] + i * views[0].row + x, v, n);
        if (ENDING == MOMENTS) {
          if constexpr (!std::is_same_v<T, float>) v = widen(narrow(v, T{}), T{});
          if (count == 0) pivot = v[0];
          v = first(v - pivot, n);
          first_sum += v, second_sum += v * v, count += n;
        }
      }
    }
  }
  if (!sums) return;
  double rest = sum(first_sum), total = rest + double(pivot) * count;
  sums[c] += total;
  sums[out.channels + c] += sum(second_sum) + pivot * (total + rest);
}

template <class T, int SAMPLING> auto finisher(const Epilogue& e) {
  if (e.ending == GATE) return finish<T, SAMPLING, GATE>;
  if (e.ending == MOMENTS) return finish<T, SAMPLING, MOMENTS>;
  return e.ending == RESIDUAL ? finish<T, SAMPLING, RESIDUAL> : finish<T, SAMPLING, ACTIVATION>;
}

template <class T> auto input_stager(const Operand& x, const Geometry& g) {
  decltype(&stage_input<Reader<T, FULL, IDENTITY>>) stage;
  with_reader<T>(x, g.source, [&](auto tag) { stage = stage_input<typename decltype(tag)::type>; });
  return stage;
}

// A layer's float32 weights, with the distance between neighbours along each axis. A distance may be negative.
struct Weights {
  const float* data;
  int64_t output, input, tap, row, column;
};

// Fills filters[point][tap * inputs + input][column][channel] for one block of output channels.
inline void transform_filters(const Weights& w, int64_t taps, int64_t inputs, int64_t first, int64_t outputs,
                              float* filters) {
  const int64_t point = taps * inputs * 3 * BLOCK, channels = std::min<int64_t>(BLOCK, outputs - first);
  for (int64_t tap = 0; tap < taps; ++tap)
    for (int64_t c = 0; c < inputs; ++c, filters += 3 * BLOCK) {
      const float* at = w.data + first * w.output + c * w.input + tap * w.tap;
      double rows[3][3 * BLOCK] = {};
      for (int64_t o = 0; o < channels; ++o)
        for (int i = 0; i < 9; ++i)
          rows[i / 3][i % 3 * BLOCK + o] = at[o * w.output + i / 3 * w.row + i % 3 * w.column];
      for (int p = 0; p < POINTS; ++p)
        for (int i = 0; i < 3 * BLOCK; ++i)
          filters[p * point + i] =
              FILTER[p][0] * rows[0][i] + FILTER[p][1] * rows[1][i] + FILTER[p][2] * rows[2][i];
    }
}

template <class T>
void forward(const Geometry& g, const Operand& x, const Weights& weights, const Operand& out,
             const Epilogue& e) {
  const int64_t depth = g.taps * x.channels, blocks = ceil_div(out.channels, BLOCK);
  const int64_t per_block = POINTS * depth * 3 * BLOCK;
  const Scratch filters(blocks * per_block + LANES);
  parallel_for(blocks, blocks * per_block > 1 << 14 ? g.threads : 1, [&](int64_t block) {
    transform_filters(weights, g.taps, x.channels, block * BLOCK, out.channels,
                      filters.at(block * per_block));
  });

  const Tiling tiling(g, tile_vectors(depth, FORWARD_VECTORS));
  const int64_t line = tiling.line, step = point_step(depth, line),
                product_step = point_step(BATCH * BLOCK, PRODUCT_LINE);
  const int64_t own = POINTS * (step + product_step);
  const int parts = std::min(g.threads, tiling.tiles);
  const auto stage = input_stager<T>(x, g);
  const auto finish = g.target == FULL      ? finisher<T, FULL>(e)
                      : g.target == NEAREST ? finisher<T, NEAREST>(e)
                                            : finisher<T, STRIDED>(e);
  Scratch scratch(parts * own);
  in_parallel(parts, g.threads, tiling.tiles, [&](int part, int64_t begin, int64_t end) {
    float *staged = scratch.at(part * own), *products = staged + POINTS * step;
    double* sums = e.sums ? e.sums + part * 2 * out.channels : nullptr;
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile(tiling, index);
      stage(x, g, tile, staged, line, step);
      for (int64_t start = 0; start < blocks; start += BATCH) {
        const int64_t stop = std::min(start + BATCH, blocks);
        for (int p = 0; p < POINTS; ++p)
          for (int s = 0; s < tile.vectors; s += GROUP)
            for (int64_t block = start; block < stop; ++block)
              multiply(staged + p * step, line, tile.slots + s,
                       filters.at((block * POINTS + p) * depth * 3 * BLOCK), depth,
                       products + p * product_step + (block - start) * BLOCK * PRODUCT_LINE + s * LANES);
        for (int64_t c = start * BLOCK; c < std::min(stop * BLOCK, out.channels); ++c)
          finish(g, tile, products + (c - start * BLOCK) * PRODUCT_LINE, product_step, out, e, c, sums);
      }
    }
  });
}

constexpr int SUM_VECTORS = (3 * BLOCK + LANES - 1) / LANES;

// sums[column * BLOCK + channel] += the dot product of one input line, shifted, with each channel's gradient.
FASTVP_INLINE void correlate(const float* input, const Tile& tile, const float* gradient, vec* sums) {
  vec acc[SUM_VECTORS * LANES] = {};
  for (int s = 0; s < tile.vectors; ++s, gradient += LANES) {
    const float* in = input + tile.slots[s];
    vec x[3] = {load(in - 1), load(in), load(in + 1)};
#pragma GCC unroll 8
    for (int c = 0; c < BLOCK; ++c) {
      vec d = load(gradient + c * GRADIENT_LINE);
#pragma GCC unroll 3
      for (int column = 0; column < 3; ++column) multiply_add(acc[column * BLOCK + c], d, x[column]);
    }
  }
#pragma GCC unroll 4
  for (int count = SUM_VECTORS * LANES / 2; count >= SUM_VECTORS; count /= 2)
#pragma GCC unroll 16
    for (int i = 0; i < count; ++i) acc[i] = pair_sums(acc[2 * i], acc[2 * i + 1]);
#pragma GCC unroll 6
  for (int i = 0; i < SUM_VECTORS; ++i) sums[i] += acc[i];
}

__attribute__((noinline)) static void correlate_lines(const float* staged, int64_t line, int64_t depth,
                                                      const Tile& tile, const float* gradient, vec* sums) {
  for (int64_t k = 0; k < depth; ++k) correlate(staged + k * line, tile, gradient, sums + k * SUM_VECTORS);
}

template <class T>
void weight_grad(const Geometry& g, const Operand& x, const Operand& grad, float* weight, float* bias) {
  const int64_t depth = g.taps * x.channels, blocks = ceil_div(grad.channels, BLOCK);
  const Tiling tiling(g, tile_vectors(depth, MOST_VECTORS));
  const int64_t line = tiling.line, step = point_step(depth, line),
                gradient_step = point_step(BLOCK, GRADIENT_LINE);
  const int64_t count = blocks * POINTS * depth * SUM_VECTORS,
                own = POINTS * (step + gradient_step) + count * LANES;
  const int parts = std::min(g.threads, tiling.tiles);
  const auto stage = input_stager<T>(x, g);
  decltype(&stage_gradient<Reader<T, FULL, IDENTITY>, BLOCK>) stage_block;
  with_reader<T>(grad, g.target,
                 [&](auto tag) { stage_block = stage_gradient<typename decltype(tag)::type, BLOCK>; });
  Scratch scratch(parts * own);
  // Per part: [block][point][depth][column][channel], then the bias. Float sums move here every FLUSH tiles.
  constexpr int FLUSH = 64;
  const int64_t total_size = count * LANES + blocks * BLOCK + 8;
  std::vector<double> totals(parts * total_size);
  in_parallel(parts, g.threads, tiling.tiles, [&](int part, int64_t begin, int64_t end) {
    float *staged = scratch.at(part * own), *gradient = staged + POINTS * step;
    vec* sums = reinterpret_cast<vec*>(gradient + POINTS * gradient_step);
    double* total = &totals[part * total_size];
    std::fill(gradient, staged + own, 0.0f);
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile(tiling, index);
      stage(x, g, tile, staged, line, step);
      for (int64_t block = 0; block < blocks; ++block) {
        stage_block(grad, g, tile, block * BLOCK, gradient, GRADIENT_LINE, gradient_step,
                    total + count * LANES);
        for (int p = 0; p < POINTS; ++p)
          correlate_lines(staged + p * step, line, depth, tile, gradient + p * gradient_step,
                          sums + (block * POINTS + p) * depth * SUM_VECTORS);
      }
      if (index % FLUSH == FLUSH - 1 || index == end - 1)
        for (int64_t v = 0; v < count; sums[v++] = vec{})
          for (int lane = 0; lane < LANES; ++lane) total[v * LANES + lane] += sums[v][lane];
    }
  });

  for (int part = 1; part < parts; ++part)
    for (int64_t i = 0; i < total_size; ++i) totals[i] += totals[part * total_size + i];
  const int64_t per_point = depth * SUM_VECTORS * LANES;
  for (int64_t o = 0; o < grad.channels; ++o) {
    bias[o] = totals[count * LANES + o];
    for (int64_t c = 0; c < x.channels; ++c)
      for (int64_t tap = 0; tap < g.taps; ++tap) {
        const double* at =
            &totals[o / BLOCK * POINTS * per_point + (tap * x.channels + c) * SUM_VECTORS * LANES];
        for (int i = 0; i < 9; ++i) {
          double value = 0;
          for (int p = 0; p < POINTS; ++p)
            value += FILTER[p][i / 3] * at[p * per_point + i % 3 * BLOCK + o % BLOCK];
          *weight++ = value;
        }
      }
  }
}

template <class Body> int run(const Geometry& g, Body body) {
  return guarded([&] { with_dtype(g.dtype, body); });
}

FASTVP_EXPORT int conv_forward(const Geometry* g, const Operand* x, const Weights* weights,
                               const Operand* out, const Epilogue* e) {
  return run(*g, [&](auto element) { forward<decltype(element)>(*g, *x, *weights, *out, *e); });
}

FASTVP_EXPORT int conv_weight_grad(const Geometry* g, const Operand* x, const Operand* grad, float* weight,
                                   float* bias) {
  return run(*g, [&](auto element) { weight_grad<decltype(element)>(*g, *x, *grad, weight, bias); });
}

}  // namespace conv
