"""Composition as a chain of matrix-by-sources products, over the steps of either implementation.

Frames are held as (batch, frame, patch, channel), in either memory order. The *state* of a frame is its
source plus all earlier ones moved to it. Its *mass* is the same for sources that are all ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastvp.interfaces.composition import CompositionPath
from fastvp.ops.composition import torch_path
from fastvp.ops.composition.reference import EPS
from fastvp.ops.core.backends import Backends, TorchBackend, TritonBackend
from fastvp.ops.core.matmul import product_dtype
from fastvp.ops.core.registration import operator


def _candidates(architecture: int) -> Sequence[CompositionPath]:
    from fastvp.kernels.composition.steps import candidates

    return candidates(architecture)


CHAIN = Backends[CompositionPath](TritonBackend(_candidates), TorchBackend(torch_path), pytorch=torch_path)


def step_dtype(sources: Tensor, implementation: str) -> torch.dtype:
    """The dtype that the steps work in. Only the kernels scale the weights into float16's range."""
    if implementation != "torch":
        return sources.dtype
    return torch.float32 if sources.dtype == torch.float16 else product_dtype(sources)


def new_frames(like: Tensor, frames: int, dtype: torch.dtype | None = None) -> Tensor:
    """Uninitialised frames with the sizes and memory order of `like`."""
    batch, _, patches, channels = like.shape
    if like.stride(3) < like.stride(2):
        return like.new_empty((batch, frames, patches, channels), dtype=dtype)
    return like.new_empty((batch, frames, channels, patches), dtype=dtype).mT


def _repeat_last(x: Tensor, frames: int) -> Tensor:
    return x[:, -1:].expand(-1, frames, *x.shape[2:])


def _allocate(sources: Tensor, past: Tensor, future: Tensor, *_: Any) -> tuple[Tensor, ...]:
    batch, frames, patches, _channels = sources.shape
    ahead = future.shape[1]
    shapes = (frames, patches), (ahead, patches), (frames - 1, 2), (ahead, 2)
    vectors = (sources.new_empty((batch, *shape), dtype=torch.float32) for shape in shapes)
    return new_frames(sources, ahead), new_frames(sources, frames), *vectors


def _flops(sources: torch.Size, past: torch.Size, future: torch.Size, *_: Any) -> int:
    """Of the reference, which multiplies out the chain from each observed frame to each future one."""
    (batch, frames, patches, channels), ahead = sources, future[1]
    chains = max(frames - 2, 0) + ahead * (frames - 1)
    return 2 * batch * patches**2 * (chains * patches + ahead * frames * channels) if ahead else 0


@operator("compose", CHAIN, _flops)
def compose(
    sources: Tensor, past: Tensor, future: Tensor, steps: CompositionPath
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The future frames, then what the backward pass needs: states, masses, denominators and statistics."""
    out, states, masses, denominators, past_statistics, future_statistics = _allocate(sources, past, future)
    if not out.numel():
        vectors = masses.zero_(), denominators.zero_(), past_statistics.zero_(), future_statistics.zero_()
        return out, states.zero_(), *vectors
    states[:, 0] = sources[:, 0]
    masses[:, 0].fill_(1)
    if past.shape[1]:
        weights, past_statistics = steps.softmax(past, sources.dtype)
        state, mass, source = states.split(1, 1), masses.split(1, 1), sources.split(1, 1)
        for i, move in enumerate(weights.mT.split(1, 1)):
            steps.product(move, (state[i], state[i + 1]), (mass[i], mass[i + 1]), add=source[i + 1], base=1.0)
        del weights, move
    ahead = future.shape[1]
    weights, future_statistics = steps.softmax(future, sources.dtype)
    steps.product(weights.mT, vector=(_repeat_last(masses, ahead), denominators), base=EPS)
    steps.product(weights.mT, (_repeat_last(states, ahead), out), divisor=denominators)
    return out, states, masses, denominators, past_statistics, future_statistics


def _allocate_gradients(
    grad: Tensor, past: Tensor, future: Tensor, out: Tensor, states: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return new_frames(states, states.shape[1]), past.new_empty(past.shape), future.new_empty(future.shape)


@operator(
    "compose_backward", CHAIN, lambda _, past, future, out, states, *__: 2 * _flops(states, past, future)
)
def compose_backward(
    grad: Tensor,
    past: Tensor,
    future: Tensor,
    out: Tensor,
    states: Tensor,
    masses: Tensor,
    denominators: Tensor,
    past_statistics: Tensor,
    future_statistics: Tensor,
    steps: CompositionPath,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the chain in reverse. A source's gradient is that of its state.

    A softmax's backward pass subtracts the sum of weight times gradient over the whole matrix. For a future
    matrix, dividing by the denominator cancels all of that sum but the part due to epsilon.
    """
    grads, grad_past, grad_future = _allocate_gradients(grad, past, future, out, states)
    if not out.numel():
        return grads.zero_(), grad_past.zero_(), grad_future.zero_()
    ahead = future.shape[1]
    if 1 not in grad.stride()[2:]:  # a matrix product reads such a tensor many times, and slowly
        grad = new_frames(out, ahead).copy_(grad)
    grad_masses = torch.empty_like(masses)

    weights = steps.weights(future, future_statistics, states.dtype, denominators)
    # The gradient of each denominator, times that denominator, by which the weights are already divided.
    grad_total = steps.dots(grad, out).neg_()
    steps.product(weights, (grad, grads[:, -1:]), (grad_total, grad_masses[:, -1:]))
    shift = (grad_total / denominators).sum(2, keepdim=True).mul_(-EPS) * denominators
    last_state, last_mass = _repeat_last(states, ahead), _repeat_last(masses, ahead)
    steps.logit_gradient(weights, (last_state, grad), (last_mass, grad_total), shift, grad_future)
    del weights

    if past.shape[1]:
        weights = steps.weights(past, past_statistics, states.dtype)
        move, state, mass = weights.split(1, 1), grads.split(1, 1), grad_masses.split(1, 1)
        for i in reversed(range(len(move))):
            steps.product(move[i], (state[i + 1], state[i]), (mass[i + 1], mass[i]))
        matrices, vectors = (states[:, :-1], grads[:, 1:]), (masses[:, :-1], grad_masses[:, 1:])
        steps.past_gradient(weights, matrices, vectors, (grads[:, :-1], grad_masses[:, :-1]), grad_past)
    return grads, grad_past, grad_future


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, past, future, ctx.implementation = inputs
    ctx.save_for_backward(past, future, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    return *compose_backward(grad, *ctx.saved_tensors, ctx.implementation), None


compose.register_fake(_allocate)
compose_backward.register_fake(_allocate_gradients)
compose.register_autograd(_backward, setup_context=_save)


def _allocate_sums(moved: Tensor, mass: Tensor, statistics: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        new_frames(moved, moved.shape[1]),
        mass.new_empty(mass.shape),
        statistics.new_empty(statistics.shape),
    )


@operator("absorb_rows", CHAIN, lambda moved, _, __, logits, *___: 2 * logits.numel() * moved[3])
def absorb_rows(
    moved: Tensor,
    moved_mass: Tensor,
    statistics: Tensor,
    logits: Tensor,
    state: Tensor,
    mass: Tensor,
    steps: CompositionPath,
) -> tuple[Tensor, Tensor, Tensor]:
    """Extend a running softmax by some rows of logits, which move the same rows of a state and its mass.

    The first three arguments, and the results, are float32: what the rows so far have moved under a softmax
    over those rows alone, and that softmax's statistics.
    """
    out, out_mass, _ = _allocate_sums(moved, moved_mass, statistics)
    weights, added = steps.softmax(logits, state.dtype)
    both = torch.stack([statistics, added])
    peak = both[..., :1].amax(0)
    totals = both[..., 1:] * (both[..., :1] - peak).exp()
    total = totals.sum(0)
    keep, share = totals / total
    frames = logits.shape[1]
    steps.product(
        weights.mT,
        (_repeat_last(state, frames), out),
        (_repeat_last(mass, frames), out_mass),
        divisor=share.reciprocal().expand_as(out_mass),
        add=moved,
        keep=keep.expand_as(out_mass),
    )
    return out, out_mass.mul_(share).addcmul_(moved_mass, keep), torch.cat([peak, total], 2)


absorb_rows.register_fake(_allocate_sums)
