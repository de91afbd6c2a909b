"""The floor: the least time for a case's work, at rates measured on this device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from fastvp.bench.clock import elapsed
from fastvp.bench.work import Work
from fastvp.runtime.torch_private import onednn_has_bfloat16

_COPY_SIZES = tuple(2**power for power in range(19, 30, 2))  # bytes read plus bytes written


def _best(function: Callable[[], object], device: torch.device) -> float:
    function()
    calls = int(0.005 / elapsed(function, device)) + 1
    return min(elapsed(function, device, calls) for _ in range(7))


@functools.cache
def _copy_rate(device: torch.device, size: int) -> float:
    source, target = torch.ones(2, size // 8, device=device)
    return size / _best(lambda: target.copy_(source), device)


def bandwidth(device: torch.device, size: int) -> float:
    """The best rate of a copy of about this size or larger, so that work which fits a cache is held to it."""
    return max(_copy_rate(device, each) for each in _COPY_SIZES if 4 * each > size or each == _COPY_SIZES[-1])


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype, tf32: bool = False) -> float:
    side = 4096 if device.type == "cuda" else 768
    a = torch.full((side, side), 0.5, dtype=dtype, device=device)
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, tf32
    try:
        rate = 2 * side**3 / _best(lambda: a @ a, device)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
    if device.type == "cpu":  # MKL's product leaves much of an AMD processor unused, and oneDNN does not
        x, weight = (
            torch.ones(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
            for shape in ((4, 128, 66, 66), (128, 128, 3, 3))
        )
        rate = max(rate, 2 * 4 * 64**2 * weight.numel() / _best(lambda: F.conv2d(x, weight), device))
    return rate


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest unit that may multiply matrices of this dtype."""
    if device.type == "cuda":
        return _product_rate(device, dtype, True)
    narrow = dtype == torch.bfloat16 and onednn_has_bfloat16()
    return max(_product_rate(device, torch.float32), _product_rate(device, dtype) if narrow else 0)


@functools.cache
def _launch(device: torch.device) -> float:
    x = torch.zeros(1, device=device)
    return _best(x.neg_, device)


def floor(work: Work, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The floor in seconds, which limit sets it, and the counts and rates behind it."""
    copy, matrix = bandwidth(device, work.bytes), matrix_rate(device, dtype)
    fma = _product_rate(device, torch.float32)
    limits = {
        "bytes": work.bytes / copy,
        "flops": work.matrix_flops / matrix + work.stencil_flops / fma,
        "launch": _launch(device),
    }
    bound = max(limits, key=limits.__getitem__)
    return dict(
        seconds=limits[bound],
        bound=bound,
        bytes=work.bytes,
        matrix_flops=work.matrix_flops,
        stencil_flops=work.stencil_flops,
        copy_rate=copy,
        matrix_rate=matrix,
        fma_rate=fma,
    )
