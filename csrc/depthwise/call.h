// What cpu_bindings.py passes to the CPU stencil. Every field is 64 bits wide.
#pragma once
#include <algorithm>
#include <cstdint>

#include "depthwise/stencil.h"

namespace cpu_stencil {

// A (B, C, T, H, W) tensor, with its strides in elements.
struct View {
  char* data;  // null if the call does not use it
  int64_t batch, channel, frame, row, pixel;

  int64_t offset(int64_t b, int64_t c, int64_t t, int64_t h) const {
    return b * batch + c * channel + t * frame + h * row;
  }
};

// A run of channels under one filter size.
struct Group {
  int64_t first, channels;
  int64_t taps[3];       // along T, H and W; zeros pass the channels through
  int64_t weight, bias;  // offsets into the parameters; -1 for none
};

enum { T, H, W };

struct Call {
  int64_t dtype, threads, backward, batch;
  int64_t bytes;                  // of the elements of `source`
  int64_t inputs[3], outputs[3];  // the sizes of `source`, and of `target` and `saved`
  int64_t dilation, up[3], down[3];
  View source, target, saved;  // x and y; or in backward the gradients of y and x, and x
  const float* parameters;
  float* gradients;
  int64_t parameter_count, group_count;

  const Group* groups() const { return reinterpret_cast<const Group*>(this + 1); }
  bool strided() const { return up[T] * up[H] * up[W] * down[T] * down[H] * down[W] > 1; }

  // Whether the tensors are too large to stay in the cache. Prefetching smaller ones only costs instructions.
  bool streams() const { return bytes > 8 << 20; }

  stencil::Axis axis(const Group& group, int index) const {
    // A dilation of the axis' size or more leaves the centre tap alone, whatever it is.
    const int taps = group.taps[index], spacing = taps > 1 ? std::min(dilation, inputs[index]) : 1;
    return {int(inputs[index]), taps, spacing, int(up[index]), int(down[index])};
  }
};

// One group's work, as tiles of channels times units of frames and rows. Nothing in a plan depends on the
// number of threads, so neither does the order of any sum.
struct Plan {
  const Call& call;
  const Group& group;
  int64_t tile = 1, units = 1;
  int64_t scratch = 0;  // the floats that `run` may use

  Plan(const Call& call, const Group& group) : call(call), group(group) {}
  virtual ~Plan() = default;
  int64_t tiles() const { return stencil::ceil_div(group.channels, tile); }

  // Some of the group's channels, over the units from `begin` to `end`.
  struct Task {
    int64_t first, channels, begin, end;
    float* scratch;    // aligned for vectors
    float* gradients;  // takes this task's share of the parameters' gradients, unless it is null
  };
  virtual void run(const Task& task) const = 0;
};

}  // namespace cpu_stencil
