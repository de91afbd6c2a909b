"""Registration of the fast paths with `torch.library`."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

#: The Python body of each registered operator, by its name in the `fastvp` namespace.
BODIES: dict[str, Callable[..., Any]] = {}


def operator(name: str) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Register `fastvp::name`, which mutates nothing and takes a tensor first.

    The body runs on that tensor's device with autocast off. A backward pass is an operator too; having no
    formula of its own, it makes double backward raise.
    """

    def register(body: Callable[..., Any]) -> torch.library.CustomOpDef:
        @functools.wraps(body)
        def run(x: Tensor, *args: Any) -> Any:
            with torch.cuda.device(x.device) if x.is_cuda else nullcontext(), torch._C._DisableAutocast():
                return body(x, *args)

        BODIES[name] = body
        return torch.library.custom_op(f"fastvp::{name}", run, mutates_args=())

    return register
