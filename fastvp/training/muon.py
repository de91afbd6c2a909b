"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1 before it is applied."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fastvp.runtime.precision import choose_dtype
from fastvp.runtime.torch_private import foreach_add_, foreach_mul_

MOMENTUM = 0.95
#: One Newton-Schulz step takes a singular value s to A s + B s^3 + C s^5.
A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5
#: The root mean square of an update, before the rate. It is about AdamW's, so both can share one rate.
UPDATE_SIZE = 0.2


def is_matrix(parameter: Tensor) -> bool:
    """Whether a parameter, flattened after its first axis, has several rows and several columns."""
    return parameter.dim() > 1 and 1 < len(parameter) < parameter.numel()


def _newton_schulz(gram: Tensor, steps: int) -> Tensor:
    """The Q for which Q X is X after `steps` steps, from the Gram matrices X X^T alone."""
    product = None
    for remaining in reversed(range(steps)):
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)
        product = factor if product is None else torch.bmm(factor, product)
        if remaining:
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    assert product is not None
    return product


def orthogonalise(stacks: list[Tensor], exact: bool) -> list[Tensor]:
    """Bring the singular values of wide matrices near 1, by five Newton-Schulz steps.

    Args:
        stacks: tensors (count, rows, columns) that all have the same number of rows. Their Gram matrices
            then have one shape, and go through the steps as one batch.
        exact: whether products keep float32's precision. All five steps then run on the small Gram
            matrices. With fewer digits that would diverge, and they are formed again for each step.

    Returns:
        Tensors of the same shapes.
    """
    stacks = [x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7) for x in stacks]
    counts = [len(x) for x in stacks]
    for steps in [STEPS] if exact else [1] * STEPS:
        factors = _newton_schulz(torch.cat([torch.bmm(x, x.mT) for x in stacks]), steps).split(counts)
        stacks = [torch.bmm(factor, x) for factor, x in zip(factors, stacks, strict=True)]
    return stacks


class _Stack:
    """Parameters of one shape. Their momenta are one tensor, so they are updated together."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        first = next(iter(parameters.values()))
        self.momentum = first.new_zeros(len(parameters), *first.shape)
        rows, columns = len(first), first.numel() // len(first)
        self.is_tall, self.short_side = rows > columns, min(rows, columns)
        self.scale = UPDATE_SIZE * math.sqrt(max(rows, columns))

    def advance(self) -> Tensor:
        """Add the gradients to the momenta. Returns Nesterov's look-ahead, as wide matrices."""
        gradients = torch.stack(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters.values()]
        )
        self.momentum.lerp_(gradients, 1 - MOMENTUM)
        matrices = gradients.lerp_(self.momentum, MOMENTUM).flatten(2)
        return matrices.mT if self.is_tall else matrices

    def changes(self, matrices: Tensor, lr: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter that has a gradient, with what to add to it."""
        matrices = (matrices.mT if self.is_tall else matrices).to(self.momentum.dtype)
        changes = (matrices * (lr * -self.scale)).reshape(self.momentum.shape)
        pairs = zip(self.parameters.values(), changes.unbind(), strict=True)
        return ((p, change) for p, change in pairs if p.grad is not None)


class Muon:
    """Muon for weights of any number of axes, each flattened after its first.

    A step never waits for the device and keeps its state at fixed addresses, so a CUDA graph can hold it.
    It multiplies in bfloat16 on a GPU that has it, and in float32 elsewhere.

    Args:
        parameters: by name, each one passing `is_matrix`, all on the device of `lr`.
        lr: the rate, as a scalar tensor that the caller may change between steps.
        weight_decay: decoupled, as AdamW's.
    """

    def __init__(self, parameters: Mapping[str, Tensor], lr: Tensor, weight_decay: float) -> None:
        self.lr, self.weight_decay = lr, weight_decay
        self.dtype = choose_dtype("auto", lr.device) if lr.is_cuda else torch.float32
        alike: dict[tuple, dict[str, Tensor]] = defaultdict(dict)
        for name, p in parameters.items():
            alike[p.shape, p.dtype][name] = p
        self._batches: dict[int, list[_Stack]] = defaultdict(list)
        for stack in map(_Stack, alike.values()):
            self._batches[stack.short_side].append(stack)

    def momenta(self) -> dict[str, Tensor]:
        """Each parameter's live momentum, by its name."""
        return {
            name: momentum
            for stacks in self._batches.values()
            for stack in stacks
            for name, momentum in zip(stack.parameters, stack.momentum, strict=True)
        }

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters from their gradients."""
        cpu_rounds = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]
        exact = self.dtype == torch.float32 and not cpu_rounds
        pairs: list[tuple[Tensor, Tensor]] = []
        for stacks in self._batches.values():
            results = orthogonalise([stack.advance().to(self.dtype) for stack in stacks], exact)
            for stack, matrices in zip(stacks, results, strict=True):
                pairs += stack.changes(matrices, self.lr)
        if not pairs:
            return
        parameters, changes = map(list, zip(*pairs, strict=True))
        if self.weight_decay:
            foreach_mul_(parameters, 1 - self.lr * self.weight_decay)
        foreach_add_(parameters, changes)
