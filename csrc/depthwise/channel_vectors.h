// The CPU stencil with a vector of channels in each register. It serves any layout and any stride.
//
// Tile: a strip along W. Loop: down the rows of a band of frames, packing each input row once into a ring of
// zero-padded float rows. Why: the strips then see one dtype and one layout, and no power-of-two stride.
// A stride along T or H skips rows or taps. Along W, the packed rows hold the whole grid of stencil::Axis.
#pragma once
#include <vector>

#include "depthwise/call.h"
#include "depthwise/rows.h"
#include "depthwise/strips.h"

namespace cpu_stencil {

struct ChannelVectors : Plan {
  static constexpr int TILE_CHANNELS = 64;          // of a channels-last task
  static constexpr int64_t RING_BYTES = 256 << 10;  // to stay in the L2 cache
  static constexpr int BAND_FRAMES = 32;            // the most frames in a unit whose filter spans frames
  static constexpr int FEWEST_TASKS = 32,
                       FEWEST_ROWS = 32;  // rows are cut to get the first, down to the second
  // A unit with up to this many bytes for each vector of channels is prefetched during the unit before it.
  static constexpr int64_t SMALL_BYTES = 32 << 10;

  // A band of output frames and a strip of output rows of one clip.
  struct Unit {
    int64_t clip;
    int frame, frames, row, rows;
  };

  const stencil::Axis t, h, w;
  const stencil::Outputs down_image;
  const int frames, taps;
  Strips strips;
  std::vector<int> input_places, output_places, strip_places;  // in a packed row
  int band, length;                                            // a unit's frames and rows
  int depth;                                                   // the input frames that a band reads
  int64_t pitch;                                               // the vectors of a packed row

  ChannelVectors(const Call& call, const Group& group)
      : Plan(call, group),
        t(call.axis(group, T)),
        h(call.axis(group, H)),
        w(call.axis(group, W)),
        down_image{int(call.outputs[H]), h.dilation},
        frames(call.outputs[T]),
        taps(t.taps * h.taps * w.taps) {
    const int width = call.outputs[W];
    const stencil::Outputs grid{std::max((w.inputs - 1) * w.up, (width - 1) * w.down) + 1, w.dilation};
    strips = choose_strips<true>(grid, w.taps);
    // A packed row holds its phases one after another, with zeros before, between and after them.
    const int pad = w.taps / 2, phase = pad + grid.strips_per_phase(strips.length) * strips.length;
    const auto place = [&](int at) { return pad + at % w.dilation * phase + at / w.dilation; };
    for (int at = 0; at < w.inputs; ++at) input_places.push_back(place(at * w.up));
    for (int at = 0; at < width; ++at) output_places.push_back(place(at * w.down));
    for (int strip = 0; strip < grid.strips(strips.length); ++strip)
      if (const int at = grid.start(strip, strips.length); grid.holds(at)) strip_places.push_back(place(at));
    pitch = (int64_t(w.dilation) * phase + pad) | 1;

    band = t.taps == 1 ? 1 : std::min(frames, BAND_FRAMES);
    depth = std::min(t.inputs, ((band - 1) * t.down + t.taps - 1) / t.up + 1);
    const int64_t ring = int64_t(h.taps) * depth * pitch, fit = RING_BYTES / (ring * sizeof(vec));
    tile = call.source.channel == 1 ? LANES * std::clamp<int64_t>(fit, 1, TILE_CHANNELS / LANES) : LANES;
    scratch = tile * (ring + 2 * pitch + 2 * (taps + 1));

    const int64_t images = call.batch * ceil_div(frames, band), rows = down_image.remaining(0);
    const int64_t cuts = ceil_div<int64_t>(FEWEST_TASKS, images * h.dilation * tiles());
    length = ceil_div(rows, std::min(cuts, ceil_div<int64_t>(rows, FEWEST_ROWS)));
    units = images * down_image.strips(length);
  }

  Unit unit(int64_t index) const {
    const int64_t image = index / down_image.strips(length), bands = ceil_div(frames, band);
    const int frame = image % bands * band, row = down_image.start(index % down_image.strips(length), length);
    return {image / bands, frame, std::min(band, frames - frame), row,
            std::min(length, down_image.remaining(row))};
  }

  void run(const Task& task) const override;
};

// The buffers and the loops of one task of a ChannelVectors plan.
class Ring {
 public:
  Ring(const ChannelVectors& plan, const Plan::Task& task)
      : call(plan.call),
        plan(plan),
        task(task),
        prefetches(call.streams() && !call.strided()),
        channels(task.channels),
        vectors(ceil_div(channels, LANES)),
        frame_pitch(vectors * plan.pitch),
        slot_pitch(plan.depth * frame_pitch),
        ring(reinterpret_cast<vec*>(task.scratch)),
        saved(ring + plan.h.taps * slot_pitch),
        output(saved + frame_pitch),
        weights(output + frame_pitch),
        totals(weights + vectors * (plan.taps + 1)),
        tap_rows(plan.taps / plan.strips.taps),
        slots(plan.h.taps) {
    simd::with_dtype(call.dtype, [&](auto value) {
      using Element = decltype(value);
      element = sizeof(Element), pack = rows::move<true, Element>, unpack = rows::move<false, Element>;
    });
    std::fill(ring, totals + vectors * (plan.taps + 1), vec{});
  }

  void run() {
    if (call.target.data)
      for_parameters(weights, !call.backward, [&](float& lane, int64_t at) { lane = call.parameters[at]; });
    for (int64_t index = task.begin; index < task.end; ++index)
      filter(plan.unit(index), plan.unit(std::min(index + 1, task.end - 1)), index + 1 < task.end);
    if (task.gradients)
      for_parameters(totals, true, [&](float& lane, int64_t at) { task.gradients[at] = lane; });
  }

 private:
  using Unit = ChannelVectors::Unit;

  // Pairs each lane of a packed filter, whose bias follows its taps, with its place among the parameters.
  template <class Visit> void for_parameters(vec* packed, bool bias, Visit visit) const {
    const int taps = plan.taps;
    for (int c = 0; c < channels; ++c) {
      float* lanes = reinterpret_cast<float*>(packed + c / LANES * (taps + 1)) + c % LANES;
      const int64_t weight = plan.group.weight + (task.first + c) * taps;
      for (int tap = 0; tap < taps; ++tap)
        visit(lanes[tap * LANES], weight + (call.backward ? taps - 1 - tap : tap));
      if (bias && plan.group.bias >= 0) visit(lanes[taps * LANES], plan.group.bias + task.first + c);
    }
  }

  const std::vector<int>& places(const View& view) const {
    return &view == &call.source ? plan.input_places : plan.output_places;
  }

  rows::Row row(const View& view, int64_t clip, int t, int h) const {
    return {view.data + view.offset(clip, plan.group.first + task.first, t, h) * element, view.channel,
            view.pixel, channels, int(places(view).size())};
  }

  rows::Packed packed(const View& view, vec* data) const { return {data, plan.pitch, places(view).data()}; }

  void filter(const Unit& unit, const Unit& next, bool has_next) {
    const stencil::Axis &t = plan.t, &h = plan.h;
    const int earliest = ceil_div(std::max(0, t.place(unit.frame, 0)), t.up);
    const int latest = std::min(t.inputs - 1, t.source(unit.frame + unit.frames - 1, t.taps - 1));
    const int64_t bytes = int64_t(unit.frames) * unit.rows * plan.w.inputs * channels * element;
    const bool fetches_next = has_next && bytes <= ChannelVectors::SMALL_BYTES * vectors;
    const int shares = vectors * plan.strip_places.size();
    int newest = -1;  // the last input row in the ring
    for (int step = 0; step < unit.rows; ++step) {
      const int at = unit.row + step * h.dilation;
      const stencil::Span row_taps = h.inside(at);
      for (int j = row_taps.first; j < row_taps.end; j += row_taps.step) {
        const int input = h.source(at, j);
        slots[j] = input / h.dilation % h.taps * slot_pitch;
        for (int frame = earliest; frame <= latest && input > newest; ++frame)
          pack(row(call.source, unit.clip, frame, input),
               packed(call.source, ring + slots[j] + (frame - earliest) * frame_pitch));
        newest = std::max(newest, input);
      }
      for (int frame = unit.frame; frame < unit.frame + unit.frames; ++frame) {
        const auto upcoming = [&](const View& view, int last) {
          const int following = fetches_next ? next.row + step * h.dilation : last + h.dilation;
          if (!prefetches || !view.data || !h.holds(following)) return rows::Prefetch();
          const Unit& later = fetches_next ? next : unit;
          return rows::Prefetch(row(view, later.clip, frame + later.frame - unit.frame, following), element,
                                shares);
        };
        rows::Prefetch ahead[] = {upcoming(call.source, newest), upcoming(call.saved, at),
                                  upcoming(call.target, at)};
        if (call.saved.data) pack(row(call.saved, unit.clip, frame, at), packed(call.saved, saved));
        filter_row(window(frame, earliest, row_taps), ahead);
        if (call.target.data) unpack(row(call.target, unit.clip, frame, at), packed(call.target, output));
        if (call.saved.data && plan.group.bias >= 0 && !call.strided())
          add_to_bias(ring + slots[h.taps / 2] + (frame - earliest) * frame_pitch);
      }
    }
  }

  // The rows of taps for an output row of `frame`, in a ring whose first frame is `earliest`.
  Window window(int frame, int earliest, stencil::Span row_taps) {
    const stencil::Span frame_taps = plan.t.inside(frame);
    const int width = plan.w.taps, height = plan.h.taps, row_length = plan.strips.taps;
    int64_t frame_offset = (plan.t.source(frame, frame_taps.first) - earliest) * frame_pitch - width / 2;
    TapRow* end = tap_rows.data();
    for (int i = frame_taps.first; i < frame_taps.end; i += frame_taps.step, frame_offset += frame_pitch)
      for (int j = row_taps.first; j < row_taps.end; j += row_taps.step)
        for (int k = 0; k < width; k += row_length)
          *end++ = {(frame_offset + slots[j] + k) * LANES, (i * height + j) * width + k};
    return {tap_rows.data(), end, LANES};
  }

  void filter_row(const Window& window, rows::Prefetch (&ahead)[3]) {
    for (int v = 0; v < vectors; ++v) {
      const vec* filter = weights + v * (plan.taps + 1);
      for (const int place : plan.strip_places) {
        if (prefetches)
          for (auto& prefetch : ahead) prefetch.step();
        const int64_t at = v * plan.pitch + place;
        if (call.target.data)
          plan.strips.convolve(window, floats(ring + at), filter, filter + plan.taps, floats(output + at),
                               LANES);
        if (call.saved.data)
          plan.strips.correlate(window, floats(ring + at), floats(saved + at), LANES,
                                totals + v * (plan.taps + 1));
      }
    }
  }

  void add_to_bias(const vec* packed_row) {
    for (int v = 0; v < vectors; ++v, packed_row += plan.pitch) {
      vec even = packed_row[0], odd = {};
      for (int64_t i = 1; i < plan.pitch; i += 2) odd += packed_row[i], even += packed_row[i + 1];
      totals[v * (plan.taps + 1) + plan.taps] += even + odd;
    }
  }

  const Call& call;
  const ChannelVectors& plan;
  const Plan::Task& task;
  const bool prefetches;
  const int channels, vectors;
  const int64_t frame_pitch, slot_pitch;  // a slot holds one input row of each of the band's frames
  vec *const ring, *const saved, *const output, *const weights, *const totals;
  std::vector<TapRow> tap_rows;
  std::vector<int64_t> slots;  // where each row of the filter finds its input row
  int element;
  decltype(&rows::move<true, float>) pack, unpack;
};

inline void ChannelVectors::run(const Task& task) const { Ring(*this, task).run(); }

}  // namespace cpu_stencil
