// Windowed motion matrices: the cosine of each patch with the patches around it in the next frame.
//
// A task is one block of a clip's grid, through all its frames. It keeps the unit vectors of the block and its
// halo in cache, with zeros outside the grid, so the inner loops have no edge cases. The forward pass runs its
// vectors along a row of the window, which is how the result lies in memory. The backward pass runs them along
// the channels, and gathers both of a patch's sums, so no two tasks write to one place.
#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/guard.h"
#include "runtime/strided.h"

using namespace simd;

namespace {

// Mirrors `_Call` in bindings.py.
struct Call {
  Strided features;  // (B, T, C, h, w)
  Strided matrices;  // (B, T - 1, N, K): the contiguous result, or its incoming gradient
  Strided gradient;  // of the features
  int64_t batch, frames, channels, height, width, radius, dtype, threads;
  double eps;

  int64_t side() const { return 2 * radius + 1; }
};

constexpr int64_t BLOCK_ROWS = 16, BLOCK_COLUMNS = 64;
constexpr int MOST_SUMS = 8;  // independent sums, which hide the latency of a multiply-add

int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }
int64_t whole_vectors(int64_t size) { return blocks(size, LANES) * LANES; }

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range widened(int64_t by, int64_t limit) const {
    return {std::max<int64_t>(begin - by, 0), std::min(end + by, limit)};
  }
};

struct Block {
  int64_t clip;
  Range rows, columns;
};

template <class Body> void each_block(const Call& c, Body body) {
  const int64_t down = blocks(c.height, BLOCK_ROWS), across = blocks(c.width, BLOCK_COLUMNS);
  with_dtype(c.dtype, [&](auto element) {
    parallel_for(c.batch * down * across, c.threads, [&](int64_t task) {
      const int64_t top = task / across % down * BLOCK_ROWS, left = task % across * BLOCK_COLUMNS;
      const Range rows{top, std::min(top + BLOCK_ROWS, c.height)};
      body(element, Block{task / across / down, rows, {left, std::min(left + BLOCK_COLUMNS, c.width)}});
    });
  });
}

template <class T> FASTVP_INLINE void copy_in(float* to, const T* from, int64_t stride, int64_t count) {
  int64_t i = 0;
  if (stride == 1)
    for (; i + LANES <= count; i += LANES) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = read(from + i * stride);
}

// Calls body(std::integral_constant<int, count>), for a count from 1 to MOST.
template <int MOST, class Body> FASTVP_INLINE void with_count(int64_t count, Body body) {
  if constexpr (MOST > 1)
    if (count < MOST) return with_count<MOST - 1>(count, body);
  body(std::integral_constant<int, MOST>{});
}

// One frame's unit vectors over a block and its halo, as (row, channel, column).
struct PlanarUnits {
  int64_t top, left, pitch, row_pitch;
  std::vector<float> values;

  PlanarUnits(const Call& c, const Block& block)
      : top(block.rows.begin - c.radius),
        left(block.columns.begin - c.radius),
        pitch(whole_vectors(block.columns.size() + 2 * c.radius) + LANES),
        row_pitch(c.channels * pitch),
        values((block.rows.size() + 2 * c.radius) * row_pitch) {}

  float* at(int64_t y, int64_t x) { return values.data() + (y - top) * row_pitch + (x - left); }

  template <class T> void fill(const Call& c, const Block& block, int64_t frame) {
    const Range rows = block.rows.widened(c.radius, c.height),
                columns = block.columns.widened(c.radius, c.width);
    const int64_t step = c.features.stride[4];
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      float* row = at(y, columns.begin);
      for (int64_t k = 0; k < c.channels; ++k)
        copy_in(row + k * pitch, c.features.at<T>(block.clip, frame, k, y) + columns.begin * step, step,
                columns.size());
      for (int64_t x = 0; x < columns.size(); x += LANES) {
        vec length{};
        for (int64_t k = 0; k < c.channels; ++k)
          length += load(row + k * pitch + x) * load(row + k * pitch + x);
        for (int i = 0; i < LANES; ++i) length[i] = std::sqrt(length[i]);
        const vec inverse = 1.0f / (length + float(c.eps));
        for (int64_t k = 0; k < c.channels; ++k)
          store(row + k * pitch + x, load(row + k * pitch + x) * inverse);
      }
    }
  }
};

// ROWS rows of the windows of the patches in one row of a block, from window row `first` on.
// `out` is (patch, window row, padded window column).
template <int ROWS>
void window_rows(const Call& c, PlanarUnits& earlier, PlanarUnits& later, int64_t y, Range columns,
                 int64_t first, float* out) {
  const int64_t side = c.side(), padded = whole_vectors(side), channels = c.channels;
  const int64_t pitch = later.pitch, row_pitch = later.row_pitch;
  const float *patches = earlier.at(y, columns.begin), *windows = later.at(y - c.radius + first, later.left);
  for (int64_t x = 0; x < columns.size(); ++x)
    for (int64_t dx = 0; dx < side; dx += LANES) {
      vec sums[ROWS] = {};
      for (int64_t k = 0; k < channels; ++k) {
        const vec value = splat(patches[k * pitch + x]);
        for (int i = 0; i < ROWS; ++i) sums[i] += value * load(windows + i * row_pitch + k * pitch + x + dx);
      }
      for (int i = 0; i < ROWS; ++i) store(out + (x * side + first + i) * padded + dx, sums[i]);
    }
}

// Drops the padding of `count` window rows. Whole vectors overlap, until one would pass the end.
template <class T> void pack(const float* from, T* to, int64_t count, int64_t side) {
  const T* end = to + count * side;
  for (; to < end; to += side)
    for (int64_t dx = 0; dx < side; dx += LANES, from += LANES) {
      if (end - to - dx >= LANES) store(to + dx, load(from));
      else store(to + dx, load(from), int(end - to - dx));
    }
}

template <class T> void forward(const Call& c, const Block& block) {
  const int64_t side = c.side();
  PlanarUnits earlier(c, block), later(c, block);
  std::vector<float> row(block.columns.size() * side * whole_vectors(side));
  later.fill<T>(c, block, 0);
  for (int64_t frame = 0; frame + 1 < c.frames; ++frame) {
    std::swap(earlier, later);
    later.fill<T>(c, block, frame + 1);
    for (int64_t y = block.rows.begin; y < block.rows.end; ++y) {
      for (int64_t first = 0; first < side; first += MOST_SUMS + 1)
        with_count<MOST_SUMS + 1>(side - first, [&](auto rows) {
          window_rows<decltype(rows)::value>(c, earlier, later, y, block.columns, first, row.data());
        });
      T* out = c.matrices.at<T>(block.clip, frame, y * c.width + block.columns.begin);
      pack(row.data(), out, block.columns.size() * side, side);
    }
  }
}

// Adjacent patches whose gradients are summed together, two vectors of channels at a time.
constexpr int GROUP = MOST_SUMS / 2;

// One frame's unit vectors over a block and its halo, as (row, column, channel), and the lengths they had.
struct PackedUnits {
  int64_t top, left, columns, pitch;
  std::vector<float> values, lengths;

  PackedUnits(const Call& c, const Block& block)
      : top(block.rows.begin - c.radius),
        left(block.columns.begin - c.radius),
        columns(block.columns.size() + 2 * c.radius),
        pitch(whole_vectors(c.channels)),
        values((block.rows.size() + 2 * c.radius) * columns * pitch),
        lengths((block.rows.size() + 2 * c.radius) * columns) {}

  int64_t index(int64_t y, int64_t x) const { return (y - top) * columns + x - left; }
  float* at(int64_t y, int64_t x) { return values.data() + index(y, x) * pitch; }

  template <class T> void fill(const Call& c, const Block& block, int64_t frame) {
    const Range rows = block.rows.widened(c.radius, c.height),
                across = block.columns.widened(c.radius, c.width);
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      const T* row = c.features.at<T>(block.clip, frame, 0, y);
      for (int64_t x = across.begin; x < across.end; ++x)
        copy_in(at(y, x), row + x * c.features.stride[4], c.features.stride[2], c.channels);
      for (int64_t x = across.begin; x < across.end; ++x) {
        float* unit = at(y, x);
        vec squares{};
        for (int64_t k = 0; k < pitch; k += LANES) squares += load(unit + k) * load(unit + k);
        const float length = lengths[index(y, x)] = std::sqrt(sum(squares)),
                    inverse = 1 / (length + float(c.eps));
        for (int64_t k = 0; k < pitch; k += LANES) store(unit + k, load(unit + k) * inverse);
      }
    }
  }
};

// Adds to `out` the unit vectors around PATCHES adjacent patches, weighted by the matrices' gradient `g`.
// With FROM_NEXT the neighbours are in the next frame, and the weights in the patch's own window. Otherwise they
// are in the frame before, and each weight is in the neighbour's window, at the opposite offset.
template <bool FROM_NEXT, int PATCHES, int VECTORS, class T>
FASTVP_INLINE void add_neighbours(const Call& c, const T* g, PackedUnits& units, int64_t y, int64_t x,
                                  int64_t channel, float* out) {
  const int64_t by_patch = c.matrices.stride[2], by_offset = c.matrices.stride[3];
  const int64_t r = c.radius, side = c.side(), pitch = units.pitch;
  const Range rows = Range{y, y + 1}.widened(r, c.height), columns = Range{x, x + 1}.widened(r, c.width);
  const int64_t step = FROM_NEXT ? by_offset : by_patch - by_offset;
  vec sums[PATCHES][VECTORS] = {};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t offset = (row - y + r) * side + columns.begin - x + r;
    const T* weight =
        FROM_NEXT ? g + (y * c.width + x) * by_patch + offset * by_offset
                  : g + (row * c.width + columns.begin) * by_patch + (side * side - 1 - offset) * by_offset;
    const float* unit = units.at(row, columns.begin) + channel;
    for (int64_t n = columns.size(); n; --n, weight += step, unit += pitch)
      for (int i = 0; i < PATCHES; ++i) {
        const vec factor = splat(read(weight + i * by_patch));
        for (int j = 0; j < VECTORS; ++j) sums[i][j] += factor * load(unit + i * pitch + j * LANES);
      }
  }
  for (int i = 0; i < PATCHES; ++i)
    for (int j = 0; j < VECTORS; ++j) {
      float* to = out + i * pitch + channel + j * LANES;
      store(to, load(to) + sums[i][j]);
    }
}

// `add_neighbours` over one row of a block. Patches go in groups where the grid's edges cut no window.
template <bool FROM_NEXT, class T>
void add_row(const Call& c, const T* g, PackedUnits& units, int64_t y, Range columns, float* out) {
  for (int64_t x = columns.begin; x < columns.end;) {
    const bool grouped = x >= c.radius && x + GROUP <= std::min(columns.end, c.width - c.radius);
    float* to = out + (x - columns.begin) * units.pitch;
    for (int64_t channel = 0; channel < units.pitch; channel += 2 * LANES)
      with_count<2>((units.pitch - channel) / LANES, [&](auto vectors) {
        if (grouped)
          add_neighbours<FROM_NEXT, GROUP, decltype(vectors)::value>(c, g, units, y, x, channel, to);
        else add_neighbours<FROM_NEXT, 1, decltype(vectors)::value>(c, g, units, y, x, channel, to);
      });
    x += grouped ? GROUP : 1;
  }
}

// Turns the gradient of a unit vector into that of the patch it came from, in place.
FASTVP_INLINE void through_norm(float* gradient, const float* unit, int64_t size, float length, float eps) {
  vec products{};
  for (int64_t k = 0; k < size; k += LANES) products += load(gradient + k) * load(unit + k);
  const float along = sum(products) / (length > 0 ? length : 1), inverse = 1 / (length + eps);
  for (int64_t k = 0; k < size; k += LANES)
    store(gradient + k, load(gradient + k) * inverse - load(unit + k) * along);
}

template <class T> void backward(const Call& c, const Block& block) {
  PackedUnits before(c, block), own(c, block), next(c, block);
  const Range columns = block.columns;
  const int64_t pitch = own.pitch, by_channel = c.gradient.stride[2], by_column = c.gradient.stride[4];
  std::vector<float> row(columns.size() * pitch);
  next.fill<T>(c, block, 0);
  for (int64_t frame = 0; frame < c.frames; ++frame) {
    std::swap(before, own);
    std::swap(own, next);
    const bool has_next = frame + 1 < c.frames;
    if (has_next) next.fill<T>(c, block, frame + 1);
    for (int64_t y = block.rows.begin; y < block.rows.end; ++y) {
      std::fill(row.begin(), row.end(), 0.0f);
      if (has_next) add_row<true>(c, c.matrices.at<T>(block.clip, frame), next, y, columns, row.data());
      if (frame) add_row<false>(c, c.matrices.at<T>(block.clip, frame - 1), before, y, columns, row.data());
      for (int64_t x = columns.begin; x < columns.end; ++x)
        through_norm(row.data() + (x - columns.begin) * pitch, own.at(y, x), pitch,
                     own.lengths[own.index(y, x)], c.eps);
      T* out = c.gradient.at<T>(block.clip, frame, 0, y) + columns.begin * by_column;
      for (int64_t k = 0; k < c.channels; ++k)
        for (int64_t x = 0; x < columns.size(); ++x)
          write(out + k * by_channel + x * by_column, row[x * pitch + k]);
    }
  }
}

}  // namespace

FASTVP_EXPORT int window_forward(const Call* c) {
  return guarded(
      [&] { each_block(*c, [&](auto element, Block block) { forward<decltype(element)>(*c, block); }); });
}

FASTVP_EXPORT int window_backward(const Call* c) {
  return guarded(
      [&] { each_block(*c, [&](auto element, Block block) { backward<decltype(element)>(*c, block); }); });
}
