// The depthwise stencil on the CPU.
//
// A task takes a tile of channels down the image. It packs each row once into a ring of zero-padded float
// rows, so the strips see one dtype and one layout, and no power-of-two stride. The backward pass keeps the
// output's gradient in the ring, and takes all three gradients from it.
#include <cstdlib>
#include <memory>
#include <vector>
#if defined(_OPENMP)
#include <omp.h>
#endif

#include "depthwise/rows.h"
#include "depthwise/stencil.h"

namespace {

using simd::LANES;
using simd::vec;
using stencil::Axis;
using stencil::ceil_div;
using stencil::Span;

constexpr int TILE_CHANNELS = 64;          // of a channels-last task
constexpr int64_t RING_BYTES = 384 << 10;  // to stay in the L2 cache
constexpr int BAND_FRAMES = 32;            // the most frames in a unit whose filter spans frames
// A unit with up to this many bytes for each vector of channels is prefetched during the unit before it.
constexpr int64_t SMALL_BYTES = 32 << 10;
// A call is cut into at most this many tasks, of at least this many elements, and more for its channel tiles.
constexpr int64_t TASKS = 256, TASK_ELEMENTS = 1 << 16;

// The three structures that Python fills in, as 64-bit integers.
struct View {
  char* data;  // null for a result that is not wanted
  int64_t batch, channel, frame, row, pixel;
};

struct Group {
  int64_t first, channels, frames, height, width;  // a filter of no frames passes its channels through
  int64_t weight, bias;                            // offsets into the parameters; -1 for none
};

struct Call {
  int64_t dtype, threads, backward, dilation;
  int64_t batch, frames, height, width;
  View source, target, input;  // x and y; or the gradients of y and x, and x
  const float* parameters;
  float* gradients;
  int64_t parameter_count, group_count;

  const Group* groups() const { return reinterpret_cast<const Group*>(this + 1); }
};

// The packed rows around one row of outputs.
struct Window {
  Span frames, rows;
  int height, width;  // of the filter
  int64_t frame_pitch;
  const int64_t* row_offsets;

  FASTVP_INLINE int tap(int i, int j, int k) const { return (i * height + j) * width + k; }
  FASTVP_INLINE const vec* row(const vec* ring, int i, int j) const {
    return ring + (i * frame_pitch + row_offsets[j]);
  }
  FASTVP_INLINE auto line(const vec* ring, int i, int j, int k) const {
    return [at = row(ring, i, j) + k](int n) { return at[n]; };
  }
};

template <int K, int R, bool HALO>
void convolve_strip(const Window& window, const vec* ring, const vec* weights, const vec* bias, vec* out) {
  vec outputs[R];
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) outputs[r] = *bias;
  stencil::for_rows<K>(window.frames, window.rows, window.width, [&](int i, int j, int k) {
    const vec* row = weights + window.tap(i, j, k);
    stencil::convolve<K, R, HALO>(outputs, window.line(ring, i, j, k), [=](int n) { return row[n]; });
  });
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) out[r] = outputs[r];
}

template <int K, int R, bool HALO>
void correlate_strip(const Window& window, const vec* ring, const vec* input, vec* totals) {
  vec centre[R];
  STENCIL_UNROLL
  for (int r = 0; r < R; ++r) centre[r] = input[r];
  stencil::for_rows<K>(window.frames, window.rows, window.width, [&](int i, int j, int k) {
    vec sums[K] = {};
    stencil::correlate<K, R, HALO>(sums, centre, window.line(ring, i, j, k));
    vec* row = totals + window.tap(i, j, k);
    STENCIL_UNROLL
    for (int n = 0; n < K; ++n) row[n] += sums[n];
  });
}

struct Strips {
  int length;
  decltype(&convolve_strip<1, 1, true>) convolve;
  decltype(&correlate_strip<1, 1, true>) correlate;
};

template <int K, int R> Strips strips_of(Axis axis) {
  constexpr bool POINT = K == 1;  // has no halo to skip, so one form serves
  if (axis.taps == K && axis.pieces(R) == 1)
    return {R, convolve_strip<K, R, POINT>, correlate_strip<K, R, POINT>};
  return {R, convolve_strip<K, R, true>, correlate_strip<K, R, true>};
}

// The strip length that covers the axis at least cost, counting a strip's overhead as two outputs.
template <int K, int R, int... SHORTER> Strips cheapest(Axis axis) {
  if constexpr (sizeof...(SHORTER) > 0) {
    const Strips other = cheapest<K, SHORTER...>(axis);
    if (axis.pieces(other.length) * (other.length + 2) < axis.pieces(R) * (R + 2)) return other;
  }
  return strips_of<K, R>(axis);
}

// Cuts the filter's width into rows of the first K that divides it.
template <int K, int... SMALLER> Strips choose_strips(Axis axis) {
  if constexpr (sizeof...(SMALLER) > 0)
    if (axis.taps % K) return choose_strips<SMALLER...>(axis);
  if constexpr (simd::REGISTERS == 32 && LANES > 4)
    return cheapest<K, 16, 11, 8, 6>(axis);
  else
    return cheapest<K, 8, 6>(axis);
}

// A band of frames and a strip of rows of one clip.
struct Unit {
  int64_t clip;
  int frame, frames, row, rows;
};

// How one group is cut up. Nothing here depends on the number of threads, so neither does any sum's order.
struct Plan {
  Group group;
  Axis t, h, w;
  Strips strips;
  std::vector<int> places, starts;  // in a packed row: of each pixel, and of each strip
  int taps, tile, band, depth,
      length;  // tile: channels; band, length: a unit's frames and rows; depth: with halo
  int64_t pitch, units;

  Plan(const Call& call, const Group& group) : group(group) {
    // A dilation of the axis' size or more leaves the centre tap alone, whatever it is.
    const auto axis = [](int64_t size, int64_t taps, int64_t dilation) {
      return Axis{int(size), int(std::max<int64_t>(taps, 1)), int(taps > 1 ? std::min(dilation, size) : 1)};
    };
    t = axis(call.frames, group.frames, 1);
    h = axis(call.height, group.height, call.dilation);
    w = axis(call.width, group.width, call.dilation);
    taps = t.taps * h.taps * w.taps;
    strips = choose_strips<11, 7, 5, 3, 1>(w);
    // A packed row holds its phases one after another, with zeros before, between and after them.
    const int pad = w.taps / 2, phase = pad + w.pieces(strips.length) * strips.length;
    for (int at = 0; at < w.size; ++at) places.push_back(pad + at % w.dilation * phase + at / w.dilation);
    for (int strip = 0; strip < w.strips(strips.length); ++strip)
      if (const int at = w.start(strip, strips.length); w.holds(at)) starts.push_back(places[at]);
    pitch = (int64_t(w.dilation) * phase + pad) | 1;
    band = t.taps == 1 ? 1 : std::min(t.size, BAND_FRAMES);
    depth = std::min(t.size, band + t.taps - 1);
    const int64_t fit = RING_BYTES / (h.taps * depth * pitch * sizeof(vec));
    tile = call.source.channel == 1 ? LANES * std::clamp<int64_t>(fit, 1, TILE_CHANNELS / LANES) : LANES;
    if (passes() && call.source.channel == 1) tile = group.channels;
    const int64_t images = call.batch * ceil_div(t.size, band);
    const int64_t cuts = ceil_div(TASKS / 8, images * h.dilation * tiles());
    length = ceil_div<int64_t>(h.remaining(0), std::min<int64_t>(cuts, ceil_div(h.remaining(0), 32)));
    units = images * h.strips(length);
  }

  bool passes() const { return group.frames == 0; }
  int64_t tiles() const { return ceil_div<int64_t>(group.channels, tile); }
  // The vectors that a task needs: the ring, a row each of the input and the output, the filter and its
  // gradient.
  int64_t scratch() const {
    return passes() ? 0 : tile / LANES * ((h.taps * depth + 2) * pitch + 2 * (taps + 1));
  }

  Unit unit(int64_t index) const {
    const int64_t image = index / h.strips(length), bands = ceil_div(t.size, band);
    const int frame = image % bands * band, row = h.start(index % h.strips(length), length);
    return {image / bands, frame, std::min(band, t.size - frame), row, std::min(length, h.remaining(row))};
  }
};

// One tile of one group's channels, over a range of units.
class Task {
 public:
  Task(const Call& call, const Plan& plan, int64_t tile, vec* scratch, int64_t* row_offsets)
      : call(call),
        plan(plan),
        first(tile * plan.tile),
        channels(std::min<int64_t>(plan.tile, plan.group.channels - first)),
        vectors(ceil_div(channels, LANES)),
        ring(scratch),
        row_offsets(row_offsets) {
    simd::with_dtype(call.dtype, [&](auto value) {
      using T = decltype(value);
      element = sizeof(T), pack = rows::move<true, T>, unpack = rows::move<false, T>, copy = rows::copy<T>;
    });
  }

  // Writes this tile's share of the parameters' gradients into `partial`, unless that is null.
  void run(int64_t begin, int64_t end, float* partial) {
    if (plan.passes()) {
      for (int64_t index = begin; index < end && call.target.data; ++index) pass(plan.unit(index));
      return;
    }
    std::fill_n(ring, plan.scratch(), vec{});
    input = ring + vectors * plan.h.taps * plan.depth * plan.pitch;
    output = input + vectors * plan.pitch;
    weights = output + vectors * plan.pitch;
    totals = weights + vectors * (plan.taps + 1);
    if (call.target.data)
      for_parameters(weights, !call.backward, [&](float& lane, int64_t at) { lane = call.parameters[at]; });
    for (int64_t index = begin; index < end; ++index)
      filter(plan.unit(index), plan.unit(std::min(index + 1, end - 1)), index + 1 < end);
    if (partial) for_parameters(totals, true, [&](float& lane, int64_t at) { partial[at] = lane; });
  }

 private:
  // Pairs each lane of a packed filter, whose bias follows its taps, with its place among the parameters.
  template <class Visit> void for_parameters(vec* packed, bool bias, Visit visit) const {
    const int taps = plan.taps;
    for (int c = 0; c < channels; ++c) {
      float* lanes = reinterpret_cast<float*>(packed + c / LANES * (taps + 1)) + c % LANES;
      const int64_t weight = plan.group.weight + (first + c) * taps;
      for (int tap = 0; tap < taps; ++tap)
        visit(lanes[tap * LANES], weight + (call.backward ? taps - 1 - tap : tap));
      if (bias && plan.group.bias >= 0) visit(lanes[taps * LANES], plan.group.bias + first + c);
    }
  }

  rows::Row row(const View& view, int64_t clip, int t, int h) const {
    const int64_t at =
        clip * view.batch + (plan.group.first + first) * view.channel + t * view.frame + h * view.row;
    return {view.data + at * element, view.channel, view.pixel, channels, plan.w.size};
  }

  rows::Packed packed(vec* data) const { return {data, plan.pitch, plan.places.data()}; }

  void pass(const Unit& unit) const {
    const bool joined = call.source.row == plan.w.size * call.source.pixel &&
                        call.target.row == plan.w.size * call.target.pixel &&
                        int64_t(unit.rows) * plan.w.size <= INT32_MAX;
    const int step = joined ? unit.rows : 1;
    for (int h = unit.row; h < unit.row + unit.rows; h += step) {
      rows::Row from = row(call.source, unit.clip, unit.frame, h),
                to = row(call.target, unit.clip, unit.frame, h);
      from.width = to.width = step * plan.w.size;
      copy(from, to);
    }
  }

  void filter(const Unit& unit, const Unit& next, bool has_next) {
    const Axis &t = plan.t, &h = plan.h;
    const int earliest = std::max(0, t.source(unit.frame, 0));
    const int latest = std::min(t.size - 1, t.source(unit.frame + unit.frames - 1, t.taps - 1));
    const int64_t frame_pitch = vectors * plan.pitch, slab = plan.depth * frame_pitch;
    const bool small = has_next && int64_t(unit.frames) * unit.rows * plan.w.size * channels * element <=
                                       SMALL_BYTES * vectors;
    const int shares = vectors * plan.starts.size();
    // Step s packs the last row that the outputs of step s read, into the slab that has just come free.
    for (int step = 1 - h.taps; step < unit.rows; ++step) {
      const int at = unit.row + step * h.dilation, newest = h.source(at, h.taps - 1);
      for (int frame = earliest; frame <= latest && h.holds(newest); ++frame)
        pack(row(call.source, unit.clip, frame, newest),
             packed(ring + (step + h.taps - 1) % h.taps * slab + (frame - earliest) * frame_pitch));
      if (step < 0) continue;
      for (int frame = unit.frame; frame < unit.frame + unit.frames; ++frame) {
        for (int j = 0, slot = step % h.taps; j < h.taps; ++j, slot = slot + 1 == h.taps ? 0 : slot + 1)
          row_offsets[j] = slot * slab + (t.source(frame, 0) - earliest) * frame_pitch;
        const auto upcoming = [&](const View& view, int last) {
          const int following = small ? next.row + step * h.dilation : last + h.dilation;
          if (!view.data || !h.holds(following)) return rows::Prefetch();
          const int64_t clip = small ? next.clip : unit.clip;
          return rows::Prefetch(row(view, clip, small ? frame + next.frame - unit.frame : frame, following),
                                element, shares);
        };
        rows::Prefetch ahead[] = {upcoming(call.source, newest), upcoming(call.input, at),
                                  upcoming(call.target, at)};
        if (call.input.data) pack(row(call.input, unit.clip, frame, at), packed(input));
        filter_row({t.inside(frame), h.inside(at), h.taps, plan.w.taps, frame_pitch, row_offsets}, ahead);
        if (call.target.data) unpack(row(call.target, unit.clip, frame, at), packed(output));
      }
    }
  }

  void filter_row(const Window& window, rows::Prefetch (&ahead)[3]) {
    for (int v = 0; v < vectors; ++v) {
      const int64_t line = v * plan.pitch;
      const vec* filter = weights + v * (plan.taps + 1);
      vec* sums = totals + v * (plan.taps + 1);
      for (const int start : plan.starts) {
        for (auto& prefetch : ahead) prefetch.step();
        const int64_t at = line + start;
        const vec* first_tap = ring + (at - plan.w.taps / 2);
        if (call.target.data)
          plan.strips.convolve(window, first_tap, filter, filter + plan.taps, output + at);
        if (call.input.data) plan.strips.correlate(window, first_tap, input + at, sums);
      }
      if (call.input.data && plan.group.bias >= 0)
        sums[plan.taps] += total(window.row(ring + line, plan.t.taps / 2, plan.h.taps / 2), plan.pitch);
    }
  }

  static vec total(const vec* values, int64_t odd_count) {
    vec even = values[0], odd = {};
    for (int64_t i = 1; i < odd_count; i += 2) odd += values[i], even += values[i + 1];
    return even + odd;
  }

  const Call& call;
  const Plan& plan;
  const int64_t first;
  const int channels, vectors;
  vec *ring, *input, *output, *weights, *totals;
  int64_t* row_offsets;
  int element;
  decltype(&rows::move<true, float>) pack, unpack;
  decltype(&rows::copy<float>) copy;
};

int thread_id() {
#if defined(_OPENMP)
  return omp_get_thread_num();
#else
  return 0;
#endif
}

void run(const Call& call) {
  std::vector<Plan> plans;
  std::vector<std::pair<int, int64_t>> tiles;  // a plan, and a tile of its channels
  int64_t scratch = 0, height = 0, units = 1, channels = 0;
  for (int index = 0; index < call.group_count; ++index) {
    const Plan& plan = plans.emplace_back(call, call.groups()[index]);
    for (int64_t tile = 0; tile < plan.tiles(); ++tile) tiles.emplace_back(index, tile);
    scratch = std::max(scratch, plan.scratch());
    height =
        std::max<int64_t>(height, plan.h.taps + 16);  // the spare entries keep threads off one cache line
    units = std::max(units, plan.units);
    channels += plan.group.channels;
  }
  const int64_t count = tiles.size(),
                elements = call.batch * call.frames * call.height * call.width * channels;
  const int64_t parts = std::clamp<int64_t>(std::min(TASKS, elements / TASK_ELEMENTS) / count, 1, units);
  // All of PyTorch's threads or one, since libgomp ends those that a smaller team leaves out.
  const int threads = parts * count > 1 && 2 * elements > TASK_ELEMENTS ? call.threads : 1;
  const std::unique_ptr<vec[]> buffers(new vec[threads * scratch]);
  std::vector<int64_t> offsets(threads * height);
  std::vector<float> partials(call.gradients ? parts * call.parameter_count : 0);

#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < parts * count; ++task) {
    const Plan& plan = plans[tiles[task % count].first];
    const int64_t part = task / count, begin = part * plan.units / parts,
                  end = (part + 1) * plan.units / parts;
    if (begin < end)
      Task(call, plan, tiles[task % count].second, buffers.get() + thread_id() * scratch,
           &offsets[thread_id() * height])
          .run(begin, end, call.gradients ? &partials[part * call.parameter_count] : nullptr);
  }

  if (!call.gradients) return;
  std::copy_n(partials.data(), call.parameter_count, call.gradients);
  for (int64_t part = 1; part < parts; ++part)
    for (int64_t i = 0; i < call.parameter_count; ++i)
      call.gradients[i] += partials[part * call.parameter_count + i];
}

}  // namespace

// `call` is a Call followed by its Groups, for a tensor that is not empty. Returns 1 if memory ran out.
FASTVP_EXPORT int depthwise(const void* call) {
  try {
    run(*static_cast<const Call*>(call));
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}
