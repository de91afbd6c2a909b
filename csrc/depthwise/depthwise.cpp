// The depthwise stencil on the CPU: plans each group of channels, and deals the work to threads.
//
// The loops are in channel_vectors.h and pixel_vectors.h. In backward they slide over the output's gradient,
// and take the gradients of the input, the weight and the bias from it in one pass.
#include <memory>
#include <vector>
#if defined(_OPENMP)
#include <omp.h>
#endif

#include "depthwise/channel_vectors.h"
#include "depthwise/pixel_vectors.h"
#include "runtime/guard.h"

namespace cpu_stencil {

// A call is cut into at most this many tasks, of at least this many elements, and more for its channel tiles.
constexpr int64_t TASKS = 256, TASK_ELEMENTS = 1 << 16;

// Copies the channels that no filter covers. A unit is a frame.
struct PassThrough : Plan {
  PassThrough(const Call& call, const Group& group) : Plan(call, group) {
    tile = call.source.channel == 1 ? group.channels : LANES;
    units = call.batch * call.inputs[T];
  }

  void run(const Task& task) const override {
    if (call.target.data) simd::with_dtype(call.dtype, [&](auto value) { copy<decltype(value)>(task); });
  }

  template <class Element> void copy(const Task& task) const {
    const int64_t height = call.inputs[H], width = call.inputs[W];
    const bool joined = call.source.row == width * call.source.pixel &&
                        call.target.row == width * call.target.pixel && height * width <= INT32_MAX;
    const int64_t rows_at_once = joined ? height : 1;
    for (int64_t unit = task.begin; unit < task.end; ++unit)
      for (int64_t h = 0; h < height; h += rows_at_once) {
        const auto row = [&](const View& view) {
          const int64_t at =
              view.offset(unit / call.inputs[T], group.first + task.first, unit % call.inputs[T], h);
          return rows::Row{view.data + at * sizeof(Element), view.channel, view.pixel, int(task.channels),
                           int(rows_at_once * width)};
        };
        rows::copy<Element>(row(call.source), row(call.target));
      }
  }
};

std::unique_ptr<Plan> make_plan(const Call& call, const Group& group) {
  if (group.weight < 0) return std::make_unique<PassThrough>(call, group);
  if (PixelVectors::suits(call, group)) return std::make_unique<PixelVectors>(call, group);
  return std::make_unique<ChannelVectors>(call, group);
}

int thread_id() {
#if defined(_OPENMP)
  return omp_get_thread_num();
#else
  return 0;
#endif
}

void run(const Call& call) {
  std::vector<std::unique_ptr<Plan>> plans;
  std::vector<std::pair<const Plan*, int64_t>> tiles;  // a plan, and the first channel of one of its tiles
  int64_t scratch = 0, units = 1, elements = 0;
  for (int index = 0; index < call.group_count; ++index) {
    const Plan& plan = *plans.emplace_back(make_plan(call, call.groups()[index]));
    for (int64_t tile = 0; tile < plan.tiles(); ++tile) tiles.emplace_back(&plan, tile * plan.tile);
    scratch = std::max(scratch, ceil_div<int64_t>(plan.scratch, LANES));
    units = std::max(units, plan.units);
    elements += call.batch * plan.group.channels;
  }
  for (const int axis : {T, H, W}) elements *= std::max(call.inputs[axis], call.outputs[axis]);
  const int64_t count = tiles.size();
  const int64_t parts = std::clamp<int64_t>(std::min(TASKS, elements / TASK_ELEMENTS) / count, 1, units);
  // All of PyTorch's threads or one, since libgomp ends those that a smaller team leaves out.
  const int threads = parts * count > 1 && 2 * elements > TASK_ELEMENTS ? call.threads : 1;
  const std::unique_ptr<vec[]> buffers(new vec[threads * scratch]);
  std::vector<float> partials(call.gradients ? parts * call.parameter_count : 0);

  simd::parallel_for<simd::Schedule::ON_DEMAND>(parts * count, threads, [&](int64_t task) {
    const auto [plan, first] = tiles[task % count];
    const int64_t part = task / count, begin = part * plan->units / parts,
                  end = (part + 1) * plan->units / parts;
    if (begin < end)
      plan->run({first, std::min(plan->tile, plan->group.channels - first), begin, end,
                 reinterpret_cast<float*>(buffers.get() + thread_id() * scratch),
                 call.gradients ? &partials[part * call.parameter_count] : nullptr});
  });

  if (!call.gradients) return;
  std::copy_n(partials.data(), call.parameter_count, call.gradients);
  for (int64_t part = 1; part < parts; ++part)
    for (int64_t i = 0; i < call.parameter_count; ++i)
      call.gradients[i] += partials[part * call.parameter_count + i];
}

}  // namespace cpu_stencil

// `call` is a Call followed by its Groups, for a tensor that is not empty.
FASTVP_EXPORT int depthwise(const cpu_stencil::Call* call) {
  return simd::guarded([&] { cpu_stencil::run(*call); });
}
