"""Small tensors that depend only on sizes, and are built once."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fastvp.runtime.torch_private import is_transforming

# Never evicted: a captured CUDA graph may read any of them.
_CONSTANTS: dict[Hashable, Tensor] = {}


def constant(build: Callable[..., Tensor], *settings: Hashable, like: Tensor) -> Tensor:
    """`build(*settings, like)`, which may use only the device and dtype of `like`. Don't write to the result."""
    if (
        torch.compiler.is_compiling()
        or type(like) is not Tensor
        or torch.jit.is_tracing()
        or is_transforming()
    ):
        return build(*settings, like)
    key = build, settings, like.device, like.dtype
    if key not in _CONSTANTS:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            return build(*settings, like)  # it has no values until the graph is replayed
        with torch.inference_mode(False):
            _CONSTANTS[key] = build(*settings, like)
    return _CONSTANTS[key]
