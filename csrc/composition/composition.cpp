// Warping: each pixel of the result reads the image at its own position plus its flow.
//
// A task is one row of the result. Taps and weights are worked out for a vector of pixels at once. Motion is
// mostly smooth, so those pixels often share a whole displacement, and then each tap is one plain load.
#include <algorithm>

#include "runtime/guard.h"
#include "runtime/strided.h"

using namespace simd;

namespace {

// Mirrors `_Call` in bindings.py. All tensors are (B, channels, H, W).
struct Call {
  Strided images, flow;
  Strided incoming;  // the result's gradient, in the backward pass
  Strided out;       // the result or the flow's gradient, with adjacent columns
  int64_t batch, channels, height, width, taps, dtype, threads;
};

template <class T> FASTVP_INLINE vec load_strided(const T* p, int64_t stride, int count) {
  if (stride == 1 && count == LANES) return load(p);
  vec v{};
  for (int i = 0; i < count; ++i) v[i] = read(p + i * stride);
  return v;
}

// The taps of a vector of pixels along one axis: the first one's index, the weights, and their derivatives.
template <int TAPS> struct Axis {
  ivec first;
  vec weight[TAPS], slope[TAPS];

  FASTVP_INLINE Axis(ivec position, vec flow, int64_t size) {
    const vec reach = splat(float(size + TAPS));  // any further, every tap is the edge pixel
    flow = flow > reach ? reach : flow < -reach ? -reach : flow;
    ivec whole = __builtin_convertvector(flow == flow ? flow : vec{}, ivec);
    whole += __builtin_convertvector(whole, vec) > flow;  // true is -1, so this rounds down
    first = position + whole - (TAPS / 2 - 1);
    const vec t = flow - __builtin_convertvector(whole, vec), s = 1.0f - t;
    if constexpr (TAPS == 2) {
      weight[0] = s, weight[1] = t;
      slope[0] = splat(-1), slope[1] = splat(1);
    } else {  // Catmull-Rom
      weight[0] = -0.5f * t * s * s, weight[1] = 1.0f + t * t * (1.5f * t - 2.5f);
      weight[3] = -0.5f * s * t * t, weight[2] = 1.0f + s * s * (1.5f * s - 2.5f);
      slope[0] = s * (t - 0.5f * s), slope[1] = t * (4.5f * t - 5.0f);
      slope[3] = -t * (s - 0.5f * t), slope[2] = -s * (4.5f * s - 5.0f);
    }
  }

  FASTVP_INLINE int64_t tap(int lane, int index, int64_t size) const {
    return std::clamp<int64_t>(first[lane] + index, 0, size - 1);
  }
};

FASTVP_INLINE bool all(ivec mask) {
  int result = -1;
  for (int i = 0; i < LANES; ++i) result &= mask[i];
  return result;
}

// Where the taps of a vector of pixels lie in a plane of the image.
template <int TAPS> struct Taps {
  int64_t rows[TAPS][LANES], columns[TAPS][LANES];
  bool adjacent;  // whether the pixels share a whole displacement, so that each tap is one plain load

  FASTVP_INLINE Taps(const Call& c, const Axis<TAPS>& down, const Axis<TAPS>& across) {
    const int left = across.first[0];
    adjacent = c.images.stride[3] == 1 && left >= 0 && left + TAPS - 1 + LANES <= c.width &&
               all((down.first == down.first[0]) & (across.first == left + lane_ids()));
    for (int lane = 0; lane < (adjacent ? 1 : LANES); ++lane)
      for (int i = 0; i < TAPS; ++i) {
        rows[i][lane] = down.tap(lane, i, c.height) * c.images.stride[2];
        columns[i][lane] = across.tap(lane, i, c.width) * c.images.stride[3];
      }
  }

  template <class T> FASTVP_INLINE vec get(const T* plane, int i, int j) const {
    if (adjacent) return load(plane + rows[i][0] + columns[j][0]);
    vec v;
    for (int lane = 0; lane < LANES; ++lane) v[lane] = read(plane + rows[i][lane] + columns[j][lane]);
    return v;
  }
};

template <class T, int TAPS, bool BACKWARD> void warp_row(const Call& c, int64_t image, int64_t y) {
  for (int64_t x = 0; x < c.width; x += LANES) {
    const int count = int(std::min<int64_t>(LANES, c.width - x));
    auto pixels = [&](const Strided& from, int64_t channel) {
      return load_strided(from.at<T>(image, channel, y, x), from.stride[3], count);
    };
    const Axis<TAPS> across(int(x) + lane_ids(), pixels(c.flow, 0), c.width);
    const Axis<TAPS> down(int(y) + ivec{}, pixels(c.flow, 1), c.height);
    const Taps<TAPS> taps(c, down, across);
    vec by_x{}, by_y{};
    for (int64_t channel = 0; channel < c.channels; ++channel) {
      const T* plane = c.images.at<T>(image, channel);
      vec value{}, slope_x{}, slope_y{};
      for (int i = 0; i < TAPS; ++i) {
        vec row{}, row_slope{};
        for (int j = 0; j < TAPS; ++j) {
          const vec tap = taps.get(plane, i, j);
          row += across.weight[j] * tap, row_slope += across.slope[j] * tap;
        }
        value += down.weight[i] * row, slope_x += down.weight[i] * row_slope, slope_y += down.slope[i] * row;
      }
      if constexpr (BACKWARD) {
        const vec incoming = pixels(c.incoming, channel);
        by_x += incoming * slope_x, by_y += incoming * slope_y;
      } else {
        store(c.out.at<T>(image, channel, y, x), value, count);
      }
    }
    if constexpr (BACKWARD) {
      store(c.out.at<T>(image, 0, y, x), by_x, count);
      store(c.out.at<T>(image, 1, y, x), by_y, count);
    }
  }
}

template <bool BACKWARD> int warp(const Call& c) {
  return guarded([&] {
    with_dtype(c.dtype, [&](auto element) {
      using T = decltype(element);
      const auto row = c.taps == 2 ? warp_row<T, 2, BACKWARD> : warp_row<T, 4, BACKWARD>;
      parallel_for(c.batch * c.height, c.threads,
                   [&](int64_t task) { row(c, task / c.height, task % c.height); });
    });
  });
}

}  // namespace

FASTVP_EXPORT int warp_forward(const Call* c) { return warp<false>(*c); }
FASTVP_EXPORT int warp_flow_gradient(const Call* c) { return warp<true>(*c); }
