# mypy: allow-untyped-defs
"""Addressing and elementwise functions that the convolution kernels share.

Pixel numbers fit 32 bits, and offsets are 64-bit. A masked load still gets an address inside its tensor, as
asynchronous copies fault otherwise on some cards.
"""

import triton
import triton.language as tl

#: The values of `Sampling`, in fastvp/interfaces/conv3x3.py.
FULL, NEAREST, STRIDED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def clamp(index, size):
    """The nearest of 0 .. size - 1."""
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def plane_offsets(pixel, channel, planes, plane_step, pixel_step, G: tl.constexpr):
    """Offsets into planes of G channels, whose steps count G values. Channels past the end repeat the last plane."""
    plane = tl.minimum(channel // G, planes - 1).to(tl.int64)
    offsets = (plane * plane_step + pixel.to(tl.int64) * pixel_step) * G + channel % G
    RUN: tl.constexpr = min(
        G & -G, 8
    )  # callers give the channels in aligned runs of 8, along the second axis
    return tl.max_contiguous(tl.multiple_of(offsets, [1, RUN]), [1, RUN])


@triton.jit
def wrap(channel, C: tl.constexpr):
    """Channels of a block padded to a power of two, at least 8, kept below C."""
    return channel if C >= 8 and C & (C - 1) == 0 else channel % C


@triton.jit
def leaky(value, slope):
    return tl.where(value > 0, value, value * slope)


@triton.jit
def load_norm(norm, channel, C: tl.constexpr):
    """The mean, and the scale and offset that normalise in one multiply-add, from (3, C) values."""
    mean, scale = tl.load(norm + channel), tl.load(norm + C + channel)
    return mean, scale, tl.load(norm + 2 * C + channel) - mean * scale


@triton.jit
def load_operand(data, layer_output, scale, offset, slope, inside, ACTIVATED: tl.constexpr):
    """An `Operand`'s values at the given pointers, and zero where not `inside`. `scale` is None without a norm."""
    value = tl.load(data, inside, 0.0)
    if scale is not None or ACTIVATED:
        wide = value.to(tl.float32)
        if layer_output is not None:
            wide += tl.load(layer_output, inside, 0.0).to(tl.float32) * scale + tl.where(inside, offset, 0.0)
        elif scale is not None:
            wide = wide * scale + tl.where(inside, offset, 0.0)
        if ACTIVATED:
            wide = leaky(wide, slope)
        value = wide.to(value.dtype)
    return value


@triton.jit
def source_image(image, time, frames, rows, TAPS: tl.constexpr, TIME_PADDING: tl.constexpr):
    """The input image under an output image's tap in time, and whether there is one."""
    present = time < TAPS
    if TAPS > 1:
        target_frames = frames + 2 * TIME_PADDING - TAPS + 1
        step = image // rows
        clip = step // target_frames
        frame = step - clip * target_frames - TIME_PADDING + time
        image = image + (clip * frames - step + frame) * rows
        present = present & (frame >= 0) & (frame < frames)
    return image, present


@triton.jit
def sample(index, size, sampling):
    """A row or column of the grid as one of a tensor that lies on it: the index, whether it exists, and the size."""
    halved, strided = (sampling + 1) // 2, sampling // 2  # 0 or 1, whether `sampling` is compiled in or not
    present = (index >= 0) & (index < size) & (index & strided == 0)
    return index >> halved, present, (size + halved) >> halved
