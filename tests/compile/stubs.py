"""Takes the arithmetic out of PyTorch's heavy CPU operators, which on a GPU cost the host only a launch."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_map_only

_HEAVY = (
    "convolution",
    "convolution_backward",
    "sum.dim_IntList",
    "upsample_bilinear2d",
    "upsample_bilinear2d_backward",
    "mm",
    "bmm",
)


def _allocating(operator):
    """A kernel that only allocates the operator's results."""
    known = {}

    def empty(like):
        return None if like is None else torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    def kernel(*args, **kwargs):
        key = tuple(x.shape if isinstance(x, torch.Tensor) else str(x) for x in args)
        if key not in known:
            known[key] = operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs)
        return tuple(map(empty, known[key])) if isinstance(known[key], tuple) else empty(known[key])

    return kernel


def stub_arithmetic():
    """Replace those operators and `copy_` for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in _HEAVY:
            operator = functools.reduce(getattr, [*name.split("."), "default"][:2], torch.ops.aten)
            library.impl(name, _allocating(operator), "CPU")
        library.impl("copy_", lambda target, *_: target, "CPU")
    return library
