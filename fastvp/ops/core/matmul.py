"""Matrix products on the fastest library that PyTorch carries for them."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fastvp.runtime.torch_private import cpu_multiplies_bfloat16, onednn_linear

# PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN does not.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype to multiply x in. A CPU emulates 16-bit products that it lacks, at a tenth of float32's speed."""
    native = not x.is_cpu or (x.dtype == torch.bfloat16 and cpu_multiplies_bfloat16())
    return x.dtype if native else torch.promote_types(x.dtype, torch.float32)


def _keeps_every_thread_busy(a: Tensor, b: Tensor) -> bool:
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    return min(rows, inner, columns) >= 16 and rows * inner * columns >= 2**21 * max(
        torch.get_num_threads(), 4
    )


def _cpu_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.float32 or not _HAS_ONEDNN or not torch.backends.mkldnn.enabled:
        return a @ b
    weight = b.mT if b.is_contiguous() else b.mT.contiguous()
    return onednn_linear(a, weight)


def products(a: Tensor, b: Tensor, like: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Yield `a @ b` in pieces, as (index, piece), for the caller to finish and store at that index.

    Both have the same batch dimensions. A piece has the memory order of `like`, and is one matrix where
    that is faster than the whole batch, so that it is still in cache. Nothing is recorded for autograd.
    """
    if like.stride(-2) < like.stride(-1):
        for index, piece in products(b.mT, a.mT, like.mT):
            yield index, piece.mT
    elif a.is_cpu and _keeps_every_thread_busy(a, b):
        for index in itertools.product(*map(range, a.shape[:-2])):
            yield index, _cpu_product(a[index], b[index])
    else:
        yield (), a @ b
