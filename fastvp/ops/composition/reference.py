"""Composition in plain PyTorch, in the paper's order."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from fastvp.ops.core.checks import compute_dtype
from fastvp.ops.motion.reference import motion_matrices, resize_matrices

EPS = 1e-6


def _softmax(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.flatten(2).softmax(-1).view_as(logits).unbind(1)


def compose(sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
    """`multiply_out`, in float32 if the call is in float16, which can't hold weights that average 1 / N^2."""
    if compute_dtype(sources) != torch.float16:
        return multiply_out(sources, past, future)
    with torch.autocast(sources.device.type, enabled=False) if not sources.is_meta else nullcontext():
        return multiply_out(sources.float(), past.float(), future.float()).half()


def multiply_out(sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
    """Multiply out the chain from each observed frame to each future one, then move the sources along it."""
    if not future.shape[1]:
        return sources[:, :0].clone()
    chains: list[Tensor] = []
    for matrix in reversed(_softmax(past)):
        chains.insert(0, matrix @ chains[0] if chains else matrix)
    stacked = torch.cat(chains, 1) if chains else None
    patches = sources.flatten(3).transpose(1, 2).flatten(2)  # (B, C, T N)
    frames = []
    for matrix in _softmax(future):
        moves = matrix if stacked is None else torch.cat([stacked @ matrix, matrix], 1)  # (B, T N, N)
        moved = patches @ moves
        frames.append((moved / (moves.sum(1, keepdim=True) + EPS)).to(moved.dtype))
    out = torch.stack(frames, 1)
    return out.view(*out.shape[:3], *sources.shape[3:])


Pair = tuple[Tensor, Tensor]


def stream_compose(sources: Pair, features: Pair, predict: Callable[[Tensor], Tensor]) -> Pair:
    """Compose the fine sources along the predicted logits, and the coarse ones along their resize."""
    fine, coarse = sources
    past = motion_matrices(features[0])
    future = predict(past)
    resized = resize_matrices(future, (fine.shape[3], fine.shape[4]), (coarse.shape[3], coarse.shape[4]))
    return compose(fine, past, future), compose(coarse, motion_matrices(features[1]), resized)
