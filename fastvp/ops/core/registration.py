"""Registration of the fast paths with `torch.library`."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fastvp.ops.core.backends import Backends, architecture
from fastvp.runtime.torch_private import without_autocast


@dataclass(frozen=True, eq=False)
class Operator:
    """What is behind `torch.ops.fastvp.NAME`. The body's last argument is a path of one of the backends."""

    name: str
    body: Callable[..., Any]
    backends: Backends[Any]

    def run(self, *args: Any) -> Any:
        """Run the body on the backend that the last argument names."""
        *args, name = args  # type: ignore[assignment]
        x, backend = args[0], self.backends.by_name[name]
        return self.body(*args, backend.paths(architecture(x.device) if backend.launches else 0)[0])


OPERATORS: dict[str, Operator] = {}


def refuse_double_backward(ctx: Any, *_: Any) -> None:
    raise RuntimeError(
        "fastvp's fast paths have no double backward. "
        'Run the forward pass inside `with fastvp.backend("reference"):`, which has.'
    )


def operator(
    name: str, backends: Backends[Any], flops: Callable[..., int] | None = None
) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Register `fastvp::name`, which mutates nothing and takes a tensor first.

    The body runs on that tensor's device with autocast off. Callers pass a backend's name last, and the body
    gets a path of that backend in its place. A backward pass is an operator too: until an operator is given a
    formula with `register_autograd`, differentiating it raises.

    Args:
        name: The operator's name.
        backends: Its family's.
        flops: For `FlopCounterMode`, which counts products and convolutions alone. It takes the operator's
            arguments, with shapes for tensors, and returns what PyTorch counts for the reference.
    """

    def register(body: Callable[..., Any]) -> torch.library.CustomOpDef:
        OPERATORS[name] = entry = Operator(name, body, backends)

        @functools.wraps(body)
        def run(x: Tensor, *args: Any) -> Any:
            with torch.cuda.device(x.device) if x.is_cuda else nullcontext(), without_autocast(x.device.type):
                return entry.run(x, *args)

        signature = inspect.signature(body)
        *parameters, path = signature.parameters.values()
        parameters.append(path.replace(name="backend", annotation=str))
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        registered = torch.library.custom_op(f"fastvp::{name}", run, mutates_args=())
        registered.register_autograd(refuse_double_backward)
        count = flops or (lambda *_: 0)
        register_flop_formula(getattr(torch.ops.fastvp, name))(lambda *args, out_shape: count(*args))
        return registered

    return register
