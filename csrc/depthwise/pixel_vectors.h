// The CPU stencil with a vector of neighbouring pixels in each register, for planar tensors at stride 1.
//
// Tile: a strip along H. Loop: one channel at a time through the frames, copying each frame's rows once into
// a ring of zero-padded float planes. Why: nothing is transposed, and few channels leave no lane idle.
#pragma once
#include <tuple>
#include <type_traits>
#include <vector>

#include "depthwise/call.h"
#include "depthwise/strips.h"

namespace cpu_stencil {

struct PixelVectors : Plan {
  static constexpr int TILE_CHANNELS = 8;
  static constexpr int64_t RING_BYTES = 128 << 10;

  const stencil::Axis t, h, w;
  const stencil::Outputs down_image;
  const Strips strips;
  const int taps, pad;                    // pad: the zeros on each side of a row
  const int band;                         // a unit's frames: all of them, if the filter spans frames
  const int slots;                        // the ring's planes
  const int64_t pitch;                    // the floats of a row
  int length;                             // a unit's rows
  std::vector<std::pair<int, int>> cuts;  // each unit's first row and its count of rows
  int64_t plane;                          // the floats of a plane

  PixelVectors(const Call& call, const Group& group)
      : Plan(call, group),
        t(call.axis(group, T)),
        h(call.axis(group, H)),
        w(call.axis(group, W)),
        down_image{h.inputs, h.dilation},
        strips(choose_strips<false>(down_image, h.taps)),
        taps(t.taps * h.taps * w.taps),
        pad(w.taps / 2 * w.dilation),
        band(t.taps > 1 ? t.inputs : 1),
        slots(std::min(t.taps, t.inputs)),
        pitch((ceil_div(w.inputs + pad, LANES) | 1) * LANES) {
    const int fit = std::max<int64_t>(2, RING_BYTES / (slots * pitch * strips.length * sizeof(float)));
    const int count = down_image.strips_per_phase(strips.length);
    length = ceil_div(count, ceil_div(count, fit)) * strips.length;
    plane = (length + h.taps - 1) * pitch;
    tile = TILE_CHANNELS;
    for (int cut = 0; cut < down_image.strips(length); ++cut)
      if (const int top = down_image.start(cut, length); down_image.holds(top))
        cuts.emplace_back(top, std::min(length, down_image.remaining(top)));
    units = call.batch * (t.inputs / band) * cuts.size();
    scratch = 2 * (taps + 1) * LANES + pitch + slots * plane;
  }

  // Whether this form can serve a group, and should beat vectors of channels.
  static bool suits(const Call& call, const Group& group) {
    const auto planar = [](const View& view) { return !view.data || view.pixel == 1; };
    if (call.strided() || call.source.pixel > 1 || !planar(call.target) || !planar(call.saved)) return false;
    if (call.inputs[W] < LANES) return false;
    // Rough cycles an element: each form moves it and multiplies it, in vectors that may be partly idle.
    const auto padded = [](int64_t size) { return double(ceil_div<int64_t>(size, LANES) * LANES) / size; };
    const double products = double(group.taps[T]) * group.taps[H] * group.taps[W] / (2 * LANES);
    return padded(call.inputs[W]) * (1 + (group.taps[H] > 1 ? 1.2 : 2) * products) <
           padded(group.channels) * (3.5 + products);
  }

  void run(const Task& task) const override;
};

// The buffers and the loops of one task of a PixelVectors plan.
template <class Element> class Planes {
 public:
  Planes(const PixelVectors& plan, const Plan::Task& task)
      : call(plan.call),
        plan(plan),
        task(task),
        width(plan.w.inputs),
        weights(reinterpret_cast<vec*>(task.scratch)),
        totals(weights + plan.taps + 1),
        ring(reinterpret_cast<float*>(totals + plan.taps + 1) + plan.pitch),
        tap_rows(plan.taps / plan.strips.taps) {
    std::fill_n(task.scratch, plan.scratch, 0.f);  // a row's padding is also the next row's
  }

  void run() {
    for (int64_t c = task.first; c < task.first + task.channels; ++c) {
      channel = plan.group.first + c;
      if (call.target.data)
        for_parameters(c, !call.backward,
                       [&](int tap, int64_t at) { weights[tap] = simd::splat(call.parameters[at]); });
      std::fill_n(totals, plan.taps + 1, vec{});
      const int cuts = plan.cuts.size(), bands = plan.t.inputs / plan.band;
      int cut = task.begin % cuts, band = task.begin / cuts % bands;
      clip = task.begin / cuts / bands;
      for (int64_t unit = task.begin; unit < task.end; ++unit) {
        std::tie(top, rows) = plan.cuts[cut];
        filter(band * plan.band);
        if (++cut == cuts) cut = 0, ++band;
        if (band == bands) band = 0, ++clip;
      }
      if (task.gradients)
        for_parameters(c, true, [&](int tap, int64_t at) { task.gradients[at] = simd::sum(totals[tap]); });
    }
  }

 private:
  // Pairs each tap, in the order (T, W, H) and then the bias, with its place among the parameters.
  template <class Visit> void for_parameters(int64_t c, bool bias, Visit visit) const {
    const int64_t weight = plan.group.weight + c * plan.taps;
    for (int i = 0, tap = 0; i < plan.t.taps; ++i)
      for (int k = 0; k < plan.w.taps; ++k)
        for (int j = 0; j < plan.h.taps; ++j, ++tap) {
          const int at = (i * plan.h.taps + j) * plan.w.taps + k;
          visit(tap, weight + (call.backward ? plan.taps - 1 - at : at));
        }
    if (bias && plan.group.bias >= 0) visit(plan.taps, plan.group.bias + c);
  }

  Element* address(const View& view, int frame, int row) const {
    return reinterpret_cast<Element*>(view.data) + view.offset(clip, channel, frame, row);
  }

  void filter(int first) {
    for (int frame = first, packed = first; frame < first + plan.band; ++frame) {
      for (; packed < std::min(plan.t.inputs, frame + plan.t.taps / 2 + 1); ++packed) pack(packed);
      if (plan.t.taps > 1 || !window.first) window = window_of(frame);
      filter_frame(frame);
    }
  }

  int64_t slot(int frame) const { return plan.slots == 1 ? 0 : frame % plan.slots * plan.plane; }

  // Copies the unit's rows of one frame, and their halo, into the ring. In backward it also sums the bias.
  void pack(int frame) {
    const int last = width - LANES, halo = plan.h.taps / 2, rows = this->rows, height = plan.h.inputs;
    const int dilation = plan.h.dilation, skipped = plan.strips.reads_halo ? 0 : halo;
    const int64_t pitch = plan.pitch, step = call.source.row;
    const bool repeats = call.source.pixel == 0,
               sums = task.gradients;  // the gradient of a sum has one pixel
    const auto fresh = simd::lane_ids() >= (LANES - width % LANES) % LANES;
    const Element* image = address(call.source, frame, 0);
    float* to = ring + slot(frame) + skipped * pitch;
    vec bias = {};
    for (int r = skipped - halo, end = plan.length + halo - skipped; r < end; ++r, to += pitch) {
      const auto copy = [&](auto read) {
        vec total = {}, value;
        for (int x = 0; x < last; x += LANES) simd::store(to + x, value = read(x)), total += value;
        simd::store(to + last, value = read(last));
        if (sums && r >= 0 && r < rows) bias += total + (fresh ? value : vec{});
      };
      const int row = top + r * dilation;
      if (row < 0 || row >= height) copy([](int) { return vec{}; });
      else if (repeats)
        copy([value = simd::splat(simd::load(image + row * step, 1)[0])](int) { return value; });
      else copy([from = image + row * step](int x) { return simd::load(from + x); });
    }
    totals[plan.taps] += bias;
  }

  Window window_of(int frame) {
    const stencil::Span frame_taps = plan.t.inside(frame);
    TapRow* end = tap_rows.data();
    for (int i = frame_taps.first; i < frame_taps.end; ++i) {
      const int64_t offset = slot(plan.t.source(frame, i));
      for (int k = 0; k < plan.w.taps; ++k)
        for (int j = 0; j < plan.h.taps; j += plan.strips.taps)
          *end++ = {offset + j * plan.pitch + plan.w.place(0, k), (i * plan.w.taps + k) * plan.h.taps + j};
    }
    return {tap_rows.data(), end, plan.pitch};
  }

  // A whole strip of floats is read and written in place. Any other goes through `buffer`.
  void filter_frame(int frame) {
    const Strips strips = plan.strips;
    const int width = this->width;
    const int64_t target_step = call.target.row * plan.h.dilation,
                  saved_step = call.saved.row * plan.h.dilation;
    vec buffer[LONGEST_STRIP];
    for (int first = 0; first < rows; first += strips.length) {
      const int count = std::min(strips.length, rows - first), row = top + first * plan.h.dilation;
      const bool in_place = std::is_same_v<Element, float> && count == strips.length;
      Element* target = call.target.data ? address(call.target, frame, row) : nullptr;
      Element* saved = call.saved.data ? address(call.saved, frame, row) : nullptr;
      for (int next = 0; next < width; next += LANES) {
        const int x = std::min(next, width - LANES);  // the last vector overlaps the one before it
        const float* origin = ring + first * plan.pitch + x;
        if (target && in_place) {
          strips.convolve(window, origin, weights, weights + plan.taps, (float*)target + x, target_step);
        } else if (target) {
          strips.convolve(window, origin, weights, weights + plan.taps, floats(buffer), LANES);
          for (int r = 0; r < count; ++r) simd::store(target + r * target_step + x, buffer[r]);
        }
        if (saved && in_place && x == next) {
          strips.correlate(window, origin, (float*)saved + x, saved_step, totals);
        } else if (saved) {
          const auto fresh = simd::lane_ids() >= next - x;
          for (int r = 0; r < strips.length; ++r)
            buffer[r] = r >= count ? vec{} : fresh ? simd::load(saved + r * saved_step + x) : vec{};
          strips.correlate(window, origin, floats(buffer), LANES, totals);
        }
      }
    }
  }

  const Call& call;
  const PixelVectors& plan;
  const Plan::Task& task;
  const int width;
  vec *const weights, *const totals;
  float* const ring;
  std::vector<TapRow> tap_rows;
  Window window = {};
  int64_t channel, clip;  // of the unit in hand
  int top, rows;
};

inline void PixelVectors::run(const Task& task) const {
  simd::with_dtype(call.dtype, [&](auto value) { Planes<decltype(value)>(*this, task).run(); });
}

}  // namespace cpu_stencil
