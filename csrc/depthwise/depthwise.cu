// The depthwise stencil on a GPU. depthwise_cuda.py describes each group in a structure of constants, and
// NVRTC compiles a kernel that calls `run` with them.
//
// A block owns LANES * V channels of one group. A thread holds V of them, and takes whole strips. Threads run
// along the channels and then along axis B, which the plan picks so that neighbours read neighbouring memory.
#pragma once
#include "depthwise/stencil.h"

namespace gpu {

using stencil::Axis;
using stencil::ceil_div;
using stencil::least;

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};

// Conversions of two 16-bit numbers in one word, the first in the low half.
STENCIL_INLINE float widen(unsigned word, int half, bf16) {
  return __uint_as_float(half ? word & 0xffff0000u : word << 16);
}

STENCIL_INLINE unsigned narrow(float low, float high, bf16) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0u;
  };
  return round(low) | round(high) << 16;
#endif
}

#if defined(__CUDA_ARCH__)
STENCIL_INLINE float widen(unsigned word, int half, f16) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(word >> 16 * half)));
  return value;
}

STENCIL_INLINE unsigned narrow(float low, float high, f16) {
  unsigned word;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word;
}
#else
float widen(unsigned word, int half, f16);  // a host that runs this file brings its own
unsigned narrow(float low, float high, f16);
#endif

// The unit of one load or store.
template <int BYTES> struct alignas(BYTES) Bits {
  unsigned words[BYTES / 4];
};
template <> struct Bits<2> {
  unsigned short words[1];
};

template <int V> struct alignas(4 * V) Vec {
  float lanes[V];

  STENCIL_INLINE void operator+=(const Vec& other) {
    STENCIL_UNROLL
    for (int v = 0; v < V; ++v) lanes[v] += other.lanes[v];
  }
  STENCIL_INLINE Vec operator*(Vec other) const {
    STENCIL_UNROLL
    for (int v = 0; v < V; ++v) other.lanes[v] *= lanes[v];
    return other;
  }
};

template <int V, class T> STENCIL_INLINE Bits<V * sizeof(T)> fetch(const T* at, bool inside) {
  Bits<V * sizeof(T)> bits = {};
  if (inside) bits = *reinterpret_cast<const Bits<V * sizeof(T)>*>(at);
  return bits;
}

template <int V, class T> STENCIL_INLINE Vec<V> load(const T* at, bool inside) {
  const auto bits = fetch<V>(at, inside);
  Vec<V> value;
  STENCIL_UNROLL
  for (int v = 0; v < V; ++v) {
    if constexpr (sizeof(T) == 4)
      value.lanes[v] = __uint_as_float(bits.words[v]);
    else
      value.lanes[v] = widen(bits.words[v / 2], v % 2, T{});
  }
  return value;
}

template <int V, class T> STENCIL_INLINE void store(T* at, const Vec<V>& value) {
  Bits<V * sizeof(T)> bits;
  STENCIL_UNROLL
  for (int v = 0; v < V; v += 4 / sizeof(T)) {
    if constexpr (sizeof(T) == 4)
      bits.words[v] = __float_as_uint(value.lanes[v]);
    else
      bits.words[v / 2] = narrow(value.lanes[v], value.lanes[least(v + 1, V - 1)], T{});
  }
  *reinterpret_cast<Bits<V * sizeof(T)>*>(at) = bits;
}

// The kernel's one argument. Sizes and strides are in the order (B, C, T, H, W).
struct Call {
  const void* source;  // the tensor that the filter slides over
  void* centre;        // written when filtering, and read when reducing
  float* parameters;   // read when filtering; a reduction writes one row of their gradients a part
  long long reversed, parts, parameter_count, sizes[5], source_strides[5], centre_strides[5];
};

// One strip of one thread's channels: where it starts, and how to read and write it.
template <class G, class T, class Index> struct Strip {
  Axis a, b, s;
  int at_a, at_b, at_s;
  const T* source;
  T* centre;
  Index source_a, source_b;        // in elements
  Index source_step, centre_step;  // in bytes, from one position of the strip to the next

  // A stride that the plan fixes turns every address along a strip into an immediate offset.
  static STENCIL_INLINE Index step(const long long* strides) {
    return (G::STRIDE ? G::STRIDE : Index(strides[G::S])) * Index(G::DILATION_S * sizeof(T));
  }
  template <class U> static STENCIL_INLINE U* advance(U* at, Index step, int count) {
    return (U*)((const char*)at + (long long)step * count);
  }

  // Rows a dilation apart share their inputs, so neighbouring threads take them unless B must stay
  // contiguous.
  static STENCIL_INLINE Axis order(const Call& call) { return {int(call.sizes[G::B]), 1, G::ORDER}; }
  static STENCIL_INLINE Axis along(const Call& call) {
    return {int(call.sizes[G::S]), G::TAPS_S, G::DILATION_S};
  }
  static STENCIL_INLINE unsigned count(const Call& call) {
    return unsigned(call.sizes[0]) * unsigned(call.sizes[G::A]) * along(call).strips(G::R) *
           order(call).strips(1);
  }

  STENCIL_INLINE Strip(const Call& call, unsigned index, int channel)
      : a{int(call.sizes[G::A]), G::TAPS_A, G::DILATION_A},
        b{int(call.sizes[G::B]), G::TAPS_B, G::DILATION_B},
        s(along(call)),
        source_a(call.source_strides[G::A]),
        source_b(call.source_strides[G::B]),
        source_step(step(call.source_strides)),
        centre_step(step(call.centre_strides)) {
    const auto digit = [&](unsigned base) {
      const unsigned value = index % base;
      index /= base;
      return int(value);
    };
    at_b = digit(order(call).strips(1));
    if constexpr (G::ORDER > 1) at_b = order(call).start(at_b, 1);
    at_s = s.start(digit(s.strips(G::R)), G::R);
    at_a = digit(a.size);
    const auto offset = [&](const long long* strides) {
      return Index(index) * Index(strides[0]) + (G::FIRST + channel) * Index(strides[1]) +
             at_a * Index(strides[G::A]) + at_b * Index(strides[G::B]) + at_s * Index(strides[G::S]);
    };
    source = static_cast<const T*>(call.source) + offset(call.source_strides);
    centre = static_cast<T*>(call.centre) + offset(call.centre_strides);
  }

  STENCIL_INLINE bool exists() const { return b.holds(at_b) && s.holds(at_s); }
  STENCIL_INLINE bool has(int r) const { return r < s.remaining(at_s); }
  STENCIL_INLINE const T* input(int r) const { return advance(source, source_step, r); }
  STENCIL_INLINE T* output(int r) const { return advance(centre, centre_step, r); }

  // The inputs of the row of taps that starts at tap (i, j, k).
  STENCIL_INLINE auto line(int i, int j, int k) const {
    static_assert(G::R + G::K - 1 < 32, "a line's inputs are marked in one word");
    const auto below = [](int n) { return (1u << least(stencil::most(n, 0), 31)) - 1; };
    const int before = G::TAPS_S / 2 - k;
    const unsigned inside = below(before + s.remaining(at_s)) & ~below(before - at_s / G::DILATION_S);
    const T* first = input(-before) + (a.source(0, i) * source_a + b.source(0, j) * source_b);
    return [first, inside, step = source_step](int n) {
      return load<G::V>(advance(first, step, n), inside & 1u << n);
    };
  }
};

// A tap's place in a channel's filter.
template <class G> STENCIL_INLINE int tap(int i, int j, int k) {
  return i * G::STEP_A + j * G::STEP_B + k * G::STEP_S;
}

// Calls `body` on this thread's strips, which lie in one consecutive share of the group's.
template <class G, class T, class Index, class Body>
STENCIL_INLINE void for_strips(const Call& call, int tile, unsigned part, Body body) {
  constexpr unsigned WORKERS = G::THREADS / G::LANES;
  const int channel = (tile * G::LANES + threadIdx.x % G::LANES) * G::V;
  if (channel >= G::CHANNELS) return;
  const unsigned count = Strip<G, T, Index>::count(call);
  const unsigned share = ceil_div(ceil_div(count, WORKERS), unsigned(call.parts)) * WORKERS;
  const unsigned end = least(count, (part + 1) * share);
  for (unsigned index = part * share + threadIdx.x / G::LANES; index < end; index += WORKERS) {
    const Strip<G, T, Index> strip(call, index, channel);
    if (strip.exists()) body(strip);
  }
}

template <class G, class T, class Index>
STENCIL_INLINE void pass_tile(const Call& call, int tile, unsigned part) {
  for_strips<G, T, Index>(call, tile, part, [](const auto& strip) {
    Bits<G::V * sizeof(T)> values[G::R];
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r) values[r] = fetch<G::V>(strip.input(r), strip.has(r));
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r)
      if (strip.has(r)) *reinterpret_cast<Bits<G::V * sizeof(T)>*>(strip.output(r)) = values[r];
  });
}

template <class G, class T, class Index>
STENCIL_INLINE void filter_tile(const Call& call, int tile, unsigned part, float* shared) {
  using Value = Vec<G::V>;
  constexpr int TAPS = G::TAPS_A * G::TAPS_B * G::TAPS_S, WIDTH = G::LANES * G::V, PITCH = G::LANES | 1;
  const int first = tile * WIDTH, channels = least(WIDTH, G::CHANNELS - first);
  // The filters go to shared memory tap by tap, with the bias as a last tap.
  STENCIL_UNROLL
  for (int pass = 0; pass < ceil_div(WIDTH * TAPS, G::THREADS); ++pass) {
    const int i = pass * G::THREADS + threadIdx.x, at = call.reversed ? TAPS - 1 - i % TAPS : i % TAPS;
    if (i < channels * TAPS)
      shared[at * PITCH * G::V + i / TAPS] = call.parameters[G::WEIGHT + first * TAPS + i];
  }
  for (int i = threadIdx.x; i < channels; i += G::THREADS)
    shared[TAPS * PITCH * G::V + i] =
        G::BIAS < 0 || call.reversed ? 0.f : call.parameters[G::BIAS + first + i];
  __syncthreads();

  const Value* weights = reinterpret_cast<const Value*>(shared) + threadIdx.x % G::LANES;
  for_strips<G, T, Index>(call, tile, part, [=](const auto& strip) {
    Value outputs[G::R];
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r) outputs[r] = weights[TAPS * PITCH];
    const auto row = [&](int i, int j, int k) {
      const auto weight = [=](int n) { return weights[tap<G>(i, j, k + n) * PITCH]; };
      stencil::convolve<G::K, G::R, G::HALO>(outputs, strip.line(i, j, k), weight);
    };
    stencil::for_rows<G::K>(strip.a.inside(strip.at_a), strip.b.inside(strip.at_b), G::TAPS_S, row);
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r)
      if (strip.has(r)) store(strip.output(r), outputs[r]);
  });
}

// The first stage of the parameters' gradient, for ROWS rows of taps: over a thread's strips, then over the
// block.
template <class G, class T, class Index>
STENCIL_INLINE void reduce_tile(const Call& call, int slot, unsigned part, float* shared) {
  using Value = Vec<G::V>;
  constexpr int TAPS = G::TAPS_A * G::TAPS_B * G::TAPS_S, SEGMENTS = G::TAPS_S / G::K, ALL_ROWS = TAPS / G::K;
  constexpr int CHUNKS = ceil_div(ALL_ROWS, G::ROWS), SUMS = G::ROWS * G::K + 1, PITCH = G::THREADS + 1;
  const int tile = slot / CHUNKS, first_row = slot % CHUNKS * G::ROWS;
  struct Taps {
    int i, j, k;
  };
  const auto locate = [](int row) {
    return Taps{row / SEGMENTS / G::TAPS_B, row / SEGMENTS % G::TAPS_B, row % SEGMENTS * G::K};
  };

  Value sums[G::ROWS][G::K] = {}, bias = {};
  for_strips<G, T, Index>(call, tile, part, [&](const auto& strip) {
    Value centre[G::R];
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r) centre[r] = load<G::V>(strip.output(r), strip.has(r));
    STENCIL_UNROLL
    for (int row = 0; row < G::ROWS; ++row) {
      const auto [i, j, k] = locate(first_row + row);
      if (i < G::TAPS_A && strip.a.holds(strip.a.source(strip.at_a, i)) &&
          strip.b.holds(strip.b.source(strip.at_b, j)))
        stencil::correlate<G::K, G::R, G::HALO>(sums[row], centre, strip.line(i, j, k));
    }
    STENCIL_UNROLL
    for (int r = 0; r < G::R; ++r)
      if (G::BIAS >= 0) bias += centre[r];
  });

  STENCIL_UNROLL
  for (int v = 0; v < G::V; ++v) {
    float* mine = shared + v * SUMS * PITCH + threadIdx.x;
    STENCIL_UNROLL
    for (int sum = 0; sum < SUMS - 1; ++sum) mine[sum * PITCH] = sums[sum / G::K][sum % G::K].lanes[v];
    mine[(SUMS - 1) * PITCH] = bias.lanes[v];
  }
  __syncthreads();

  float* partial = call.parameters + part * call.parameter_count;
  for (int item = threadIdx.x; item < G::LANES * G::V * SUMS; item += G::THREADS) {
    const int sum = item % SUMS, channel = tile * G::LANES * G::V + item / SUMS, row = first_row + sum / G::K;
    if (channel >= G::CHANNELS) break;
    const float* column = shared + item % (G::V * SUMS) * PITCH + item / (G::V * SUMS);
    float total = 0;
    for (int thread = 0; thread < G::THREADS; thread += G::LANES) total += column[thread];
    const auto [i, j, k] = locate(row);
    if (sum < SUMS - 1) {
      if (row < ALL_ROWS) partial[G::WEIGHT + channel * TAPS + tap<G>(i, j, k + sum % G::K)] = total;
    } else if (G::BIAS >= 0 && first_row == 0) {
      partial[G::BIAS + channel] = total;
    }
  }
}

// Finds the block's group. Consecutive blocks take all the channels of one part, so they share DRAM pages.
template <bool REDUCE, class T, class Index, class G, class... Rest>
STENCIL_INLINE void serve(const Call& call, int slot, unsigned part, float* shared) {
  if constexpr (sizeof...(Rest) > 0)
    if (slot >= G::SLOTS) return serve<REDUCE, T, Index, Rest...>(call, slot - G::SLOTS, part, shared);
  if constexpr (REDUCE)
    reduce_tile<G, T, Index>(call, slot, part, shared);
  else if constexpr (G::WEIGHT < 0)
    pass_tile<G, T, Index>(call, slot, part);
  else
    filter_tile<G, T, Index>(call, slot, part, shared);
}

template <bool REDUCE, class T, class Index, class... Groups>
STENCIL_INLINE void run(const Call& call, float* shared) {
  constexpr unsigned SLOTS = (Groups::SLOTS + ...);
  serve<REDUCE, T, Index, Groups...>(call, blockIdx.x % SLOTS, blockIdx.x / SLOTS, shared);
}

}  // namespace gpu
