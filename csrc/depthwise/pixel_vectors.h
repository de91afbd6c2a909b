// The CPU stencil with a vector of neighbouring pixels in each register, for planar tensors at stride 1.
//
// Tile: a strip along H. Loop: one channel at a time through the frames, copying each frame's rows once into
// a ring of zero-padded float planes. Why: nothing is transposed, and few channels leave no lane idle.
#pragma once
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
  const int taps, pad;  // pad: the zeros on each side of a row
  const int band;       // a unit's frames: all of them, if the filter spans frames
  const int slots;      // the ring's planes
  const int64_t pitch;  // the floats of a row
  int length;           // a unit's rows
  int64_t plane;        // the floats of a plane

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
    units = call.batch * (t.inputs / band) * down_image.strips(length);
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
        for_parameters(c, !call.backward, [&](int tap, int64_t at) { weights[tap] = simd::splat(call.parameters[at]); });
      std::fill_n(totals, plan.taps + 1, vec{});
      for (int64_t index = task.begin; index < task.end; ++index) filter(index);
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

  void filter(int64_t unit) {
    const int64_t cuts = plan.down_image.strips(plan.length), image = unit / cuts;
    const int bands = plan.t.inputs / plan.band, first = image % bands;
    clip = image / bands, top = plan.down_image.start(unit % cuts, plan.length);
    rows = std::min(plan.length, plan.down_image.remaining(top));
    for (int frame = first, packed = first; frame < first + plan.band; ++frame) {
      for (; packed < std::min(plan.t.inputs, frame + plan.t.taps / 2 + 1); ++packed) pack(packed);
      filter_frame(frame);
    }
  }

  int64_t slot(int frame) const { return frame % plan.slots * plan.plane; }

  void pack(int frame) {
    const int width = this->width;
    const int64_t pixel = call.source.pixel;
    float* to = ring + slot(frame);
    for (int r = 0; r < plan.length + plan.h.taps - 1; ++r, to += plan.pitch) {
      const int row = plan.h.source(top, r);
      const Element* from = plan.h.holds(row) ? address(call.source, frame, row) : nullptr;
      if (from && pixel) {
        for (int x = 0; x < width - LANES; x += LANES) simd::store(to + x, simd::load(from + x));
        simd::store(to + width - LANES, simd::load(from + width - LANES));
      } else {  // padding, or the gradient of a sum, which repeats one pixel
        const vec value = simd::splat(from ? simd::load(from, 1)[0] : 0.f);
        for (int x = 0; x < width - LANES; x += LANES) simd::store(to + x, value);
        simd::store(to + width - LANES, value);
      }
    }
  }

  Window window(int frame) {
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

  void filter_frame(int frame) {
    const Window window = this->window(frame);
    const Strips strips = plan.strips;
    const int width = this->width;
    const int64_t pitch = plan.pitch, centre = slot(frame) + plan.h.taps / 2 * pitch;
    const int64_t target_step = call.target.row * plan.h.dilation, saved_step = call.saved.row * plan.h.dilation;
    vec strip[LONGEST_STRIP], bias = {};
    for (int first = 0; first < rows; first += strips.length) {
      const int count = std::min(strips.length, rows - first), row = top + first * plan.h.dilation;
      Element* target = call.target.data ? address(call.target, frame, row) : nullptr;
      const Element* saved = call.saved.data ? address(call.saved, frame, row) : nullptr;
      for (int next = 0; next < width; next += LANES) {
        const int x = std::min(next, width - LANES);  // the last vector overlaps the one before it
        const float* origin = ring + first * pitch + x;
        if (target) {
          strips.convolve(window, origin, weights, weights + plan.taps, strip);
          for (int r = 0; r < count; ++r) simd::store(target + r * target_step + x, strip[r]);
        }
        if (saved) {
          const auto fresh = simd::lane_ids() >= next - x;
          vec total = {};
          for (int r = 0; r < count; ++r) {
            strip[r] = fresh ? simd::load(saved + r * saved_step + x) : vec{};
            total += simd::load(origin + centre + r * pitch);
          }
          for (int r = count; r < strips.length; ++r) strip[r] = vec{};
          bias += fresh ? total : vec{};
          strips.correlate(window, origin, strip, totals);
        }
      }
    }
    totals[plan.taps] += bias;
  }

  const Call& call;
  const PixelVectors& plan;
  const Plan::Task& task;
  const int width;
  vec *const weights, *const totals;
  float* const ring;
  std::vector<TapRow> tap_rows;
  int64_t channel, clip;  // of the unit in hand
  int top, rows;
};

inline void PixelVectors::run(const Task& task) const {
  simd::with_dtype(call.dtype, [&](auto value) { Planes<decltype(value)>(*this, task).run(); });
}

}  // namespace cpu_stencil
