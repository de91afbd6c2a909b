// Moves rows between a tensor of any dtype and strides and a buffer with one float vector of channels a
// pixel.
#pragma once
#include <algorithm>
#include <numeric>

#include "runtime/simd.h"

namespace rows {

using simd::LANES;
using simd::vec;

// Some channels of one row of a tensor. Strides count elements.
struct Row {
  char* data;
  int64_t channel_stride, pixel_stride;
  int channels, width;
};

// A row of float vectors: vector v of pixel w is `data[v * pitch + places[w]]`.
struct Packed {
  vec* data;
  int64_t pitch;
  const int* places;
};

// Moves up to LANES pixels of up to LANES channels, from a row into vectors if PACK, or else back.
template <bool PACK, class T>
FASTVP_INLINE void move_tile(T* at, int64_t channel_stride, int lanes, int pixels, vec* data,
                             const int* places) {
  vec tile[LANES];
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) {
    if constexpr (PACK) tile[i] = i < lanes ? simd::load(at + i * channel_stride, pixels) : vec{};
    else tile[i] = i < pixels ? data[places[i]] : vec{};
  }
  simd::transpose(tile);
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) {
    if (PACK && i < pixels) data[places[i]] = tile[i];
    if (!PACK && i < lanes) simd::store(at + i * channel_stride, tile[i], pixels);
  }
}

// Packs a row if PACK, with zeros in the lanes past its last channel, or else unpacks it.
template <bool PACK, class T> void move(const Row& row, const Packed& packed) {
  const auto [bytes, channel_stride, pixel_stride, channels, width] = row;
  auto [data, pitch, places] = packed;
  int c = 0;
  // Neighbouring vectors move together, since single ones a power of two apart crowd one set of the cache.
  constexpr int RUN = 4;
  for (; channel_stride == 1 && c + RUN * LANES <= channels; c += RUN * LANES, data += RUN * pitch) {
    T* at = reinterpret_cast<T*>(bytes) + c;
    for (int w = 0; w < width; ++w, at += pixel_stride) {
      vec* place = data + places[w];
#pragma GCC unroll 16
      for (int v = 0; v < RUN; ++v) {
        if constexpr (PACK) place[v * pitch] = simd::load(at + v * LANES);
        else simd::store(at + v * LANES, place[v * pitch]);
      }
    }
  }
  for (; c < channels; c += LANES, data += pitch) {
    T* at = reinterpret_cast<T*>(bytes) + c * channel_stride;
    const int lanes = std::min(LANES, channels - c);
    if (channel_stride == 1 && lanes == LANES) {
#pragma GCC unroll 4
      for (int w = 0; w < width; ++w, at += pixel_stride) {
        if constexpr (PACK) data[places[w]] = simd::load(at);
        else simd::store(at, data[places[w]]);
      }
    } else if (channel_stride == 1) {
      for (int w = 0; w < width; ++w, at += pixel_stride) {
        if constexpr (PACK) data[places[w]] = simd::load(at, lanes);
        else simd::store(at, data[places[w]], lanes);
      }
    } else if (pixel_stride == 1) {
      int w = 0;
      for (; lanes == LANES && w + LANES <= width; w += LANES)
        move_tile<PACK>(at + w, channel_stride, LANES, LANES, data, places + w);
      for (; w < width; w += LANES)
        move_tile<PACK>(at + w, channel_stride, lanes, std::min(LANES, width - w), data, places + w);
    } else {
      T pixel[LANES] = {};
      for (int w = 0; w < width; ++w, at += pixel_stride) {
        if constexpr (PACK) {
          if (w == 0 || pixel_stride)  // the gradient of a sum or a mean repeats one pixel
            for (int i = 0; i < lanes; ++i) pixel[i] = at[i * channel_stride];
          data[places[w]] = simd::load(pixel);
        } else {
          simd::store(pixel, data[places[w]]);
          for (int i = 0; i < lanes; ++i) at[i * channel_stride] = pixel[i];
        }
      }
    }
  }
}

template <class T> void copy(const Row& from, const Row& to) {
  const auto part = [&](const Row& row, int c, int w) {
    return Row{row.data + (c * row.channel_stride + w * row.pixel_stride) * sizeof(T), row.channel_stride,
               row.pixel_stride, std::min(LANES, to.channels - c), std::min(LANES, to.width - w)};
  };
  if (from.channel_stride == 1 && to.channel_stride == 1) {
    for (int w = 0; w < to.width; ++w)
      std::memcpy(part(to, 0, w).data, part(from, 0, w).data, to.channels * sizeof(T));
  } else if (from.pixel_stride == 1 && to.pixel_stride == 1) {
    for (int c = 0; c < to.channels; ++c)
      std::memcpy(part(to, c, 0).data, part(from, c, 0).data, to.width * sizeof(T));
  } else {
    vec tile[LANES];
    int places[LANES];
    std::iota(places, places + LANES, 0);
    for (int c = 0; c < to.channels; c += LANES)
      for (int w = 0; w < to.width; w += LANES) {
        move<true, T>(part(from, c, w), {tile, 0, places});
        move<false, T>(part(to, c, w), {tile, 0, places});
      }
  }
}

// Fetches a row into the cache a share at a time, so that memory works while the core computes.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(const Row& row, int element, int shares) : at(row.data) {
    const bool by_pixel = row.channel_stride == 1;
    left = by_pixel ? row.width : row.pixel_stride == 1 ? row.channels : 0;
    bytes = int64_t(by_pixel ? row.channels : row.width) * element;
    stride = (by_pixel ? row.pixel_stride : row.channel_stride) * element;
    share = (left + shares - 1) / shares;
  }

  FASTVP_INLINE void step() {
    const int runs = std::min(share, left);
    for (int64_t byte = 0; byte < bytes; byte += 64)
#pragma GCC unroll 4
      for (int run = 0; run < runs; ++run) __builtin_prefetch(at + run * stride + byte, 0, 2);
    at += runs * stride, left -= runs;
  }

 private:
  const char* at = nullptr;
  int64_t bytes = 0, stride = 0;
  int left = 0, share = 0;
};

}  // namespace rows
