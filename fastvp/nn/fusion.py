"""When a module may be bypassed by a fused op, and how a fused stretch is recomputed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastvp.ops.core import dispatch


def is_plain(module: nn.Module, *kinds: type) -> bool:
    """Whether reading the module's parameters says all that calling it would: no subclass and no hooks."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return type(module) in kinds and not any(len(kind) for kind in hooks) and "forward" not in module.__dict__


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, keeping only `args` for backward, which runs it again on the same backend."""
    if not torch.is_grad_enabled():
        return function(*args)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if not torch.compiler.is_compiling():
        selected = dispatch.state.backend

        def run(*args: Any) -> Any:
            with dispatch.backend(selected):
                return function(*args)

        return checkpoint(run, *args, **options)
    return checkpoint(function, *args, **options)
