"""Motion matrices, prediction and composition for inference, in memory that is linear in the patches."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastvp.ops.composition import chain, reference
from fastvp.ops.composition.compose import compose
from fastvp.ops.composition.reference import EPS, Pair
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.motion import resize_matrices as resize
from fastvp.ops.motion.motion_matrices import check_frames, motion_matrices, motion_rows

_OP = Op("stream_compose", chain.CHAIN, least=2**9)
_DEFAULT_LOGITS = 2**21  # of each frame, over the batch, in one call of `predict`
_MOST_BLOCK_ROWS = 2048


def _block_rows(sources: Tensor) -> int:
    """How many rows to absorb at once. Each block rewrites the sums, so it should be about their size."""
    return min(sources.shape[2], _MOST_BLOCK_ROWS)


class _Move:
    """A state and its mass, moved along matrices whose rows arrive in order."""

    def __init__(self, state: Tensor, mass: Tensor, implementation: str) -> None:
        self.state, self.mass, self.implementation = state, mass, implementation
        self.sums: tuple[Tensor, ...] = ()
        self.row = 0

    def absorb(self, logits: Tensor) -> None:
        batch, frames, count, patches = logits.shape
        if not self.sums:
            moved = chain.new_frames(self.state, frames, torch.float32).zero_()
            statistics = moved.new_zeros((batch, frames, 2))
            statistics[..., 0].fill_(-math.inf)
            self.sums = moved, moved.new_zeros((batch, frames, patches)), statistics
        rows = slice(self.row, self.row + count)
        state, mass = self.state[:, :, rows], self.mass[:, :, rows]
        self.sums = chain.absorb_rows(*self.sums, logits, state, mass, self.implementation)
        self.row += count

    def frames(self, like: Tensor) -> Tensor:
        """The weighted means, once every row has been absorbed."""
        moved, mass, _ = self.sums
        means = moved.div_(mass[..., None] + EPS).to(like.dtype)
        return means.mT.unflatten(3, like.shape[3:])


def _move_from_last_frame(sources: Tensor, features: Tensor, implementation: str) -> _Move:
    """Run the chain over the observed frames."""
    dtype = chain.step_dtype(sources, implementation)
    frames = sources.flatten(3).mT
    batch, count, patches, _ = frames.shape
    state, mass = frames[:, :1], frames.new_ones((batch, 1, patches), dtype=torch.float32)
    # Rows of past logits cost little, so narrow sources take more of them than their sums call for.
    block = max(_block_rows(sources), _DEFAULT_LOGITS // (batch * patches))
    for i in range(1, count):
        move = _Move(state.to(dtype), mass, implementation)
        for start in range(0, patches, block):
            move.absorb(motion_rows(features[:, i - 1 : i + 1], start, start + block, implementation))
        state, mass = move.sums[0].add_(frames[:, i : i + 1]), move.sums[1].add_(1)
    return _Move(state.to(dtype), mass, implementation)


class _Window:
    """The resize of logits whose grid rows arrive in order. It keeps the few that are still needed."""

    def __init__(self, grid: resize.Size, size: resize.Size) -> None:
        self.grid, self.size = grid, size
        self.held: list[Tensor] = []
        self.seen = self.done = 0  # grid rows taken in, and given out

    def push(self, logits: Tensor) -> Tensor:
        """Take whole grid rows of logits, and return the resized rows that they complete, if any."""
        (old, width), new = self.grid, self.size[0]
        x = logits.to(resize.exact_dtype(logits.dtype, self.grid, self.size)).unflatten(2, (-1, width))
        window = torch.cat([*self.held, resize.resize_grid_rows(x, self.grid, self.size)], 2)
        self.seen += x.shape[2]
        self.held = [window[:, :, -3:]]  # an unfinished row's four taps include one that is yet to come
        start = self.done
        while self.done < new and resize.cubic_taps(self.done, old, new).stop <= self.seen:
            self.done += 1
        matrix = resize.interpolation_matrix(old, new, True, window)
        part = matrix[start : self.done, self.seen - window.shape[2] : self.seen]
        return resize.apply_along(window, 2, part).flatten(2, 3).to(logits.dtype)


def _check(sources: Pair, features: Pair, rows: int | None) -> None:
    for name, pair in ("sources", sources), ("features", features):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} must be a (fine, coarse) pair of tensors")
    first = sources[0]
    check_frames("sources[0]", first)
    check_tensor("sources[1]", sources[1], (*first.shape[:2], "C", "h", "w"), first)
    for i in range(2):
        check_tensor(f"features[{i}]", features[i], (*first.shape[:2], "C", *sources[i].shape[3:]), first)
        if 0 in sources[i].shape[2:]:
            raise ValueError(f"sources[{i}] must have channels and patches; got {tuple(sources[i].shape)}")
        for name, x in (f"sources[{i}]", sources[i]), (f"features[{i}]", features[i]):
            check_dtype(name, x, first)
            if x.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires grad, but stream_compose has none: use torch.no_grad()")
    if rows is not None and rows < 1:
        raise ValueError(f"rows must be at least 1; got {rows}")


def stream_compose(
    sources: Pair, features: Pair, predict: Callable[[Tensor], Tensor], rows: int | None = None
) -> Pair:
    """Compose the (fine, coarse) `sources` along the motion of `features`, never holding a whole matrix.

    There are no gradients. The coarse future logits are the fine ones resized.

    Args:
        sources: The fine and the coarse grid's, each (B, T, C, h, w).
        features: On the same two grids, with any number of channels.
        predict: Maps rows of the fine past logits (B, T - 1, R, N) to the same rows of the future ones
            (B, T', R, N). It must treat each row on its own.
        rows: The most that `predict` gets at a time. By default, about two million logits a frame.

    Returns:
        The fine and the coarse future frames, each (B, T', C, h, w).

    Example:
        >>> grids = torch.randn(1, 4, 8, 6, 6), torch.randn(1, 4, 8, 3, 3)
        >>> fine, coarse = fastvp.ops.stream_compose(grids, grids, lambda past: past[:, -1:], rows=12)
    """
    _check(sources, features, rows)
    dtype = compute_dtype(sources[0])
    with torch.no_grad():
        sources = sources[0].to(dtype), sources[1].to(dtype)
        features = features[0].to(dtype), features[1].to(dtype)
        implementation = _OP.choose(sources[0])
        if implementation == "reference" or not sources[0].shape[0]:
            return reference.stream_compose(sources, features, predict)
        batch, patches = sources[0].shape[0], sources[0].shape[3] * sources[0].shape[4]
        rows = rows or max(_DEFAULT_LOGITS // (batch * patches), 1)
        if rows >= patches:
            return compose_grids(sources, features, predict)
        return _stream(sources, features, predict, rows, implementation)


def _predicted(predict: Callable[[Tensor], Tensor], past: Tensor) -> Tensor:
    future = predict(past)
    check_tensor("the result of predict", future, (past.shape[0], "T'", *past.shape[2:]), past)
    return future


def compose_grids(sources: Pair, features: Pair, predict: Callable[[Tensor], Tensor]) -> Pair:
    """What `stream_compose` computes, on whole matrices and with gradients."""
    fine, coarse = ((x.shape[3], x.shape[4]) for x in features)
    past = motion_matrices(features[0])
    future = _predicted(predict, past)
    resized = resize.resize_matrices(future, fine, coarse)
    return compose(sources[0], past, future), compose(sources[1], motion_matrices(features[1]), resized)


def _stream(
    sources: Pair, features: Pair, predict: Callable[[Tensor], Tensor], rows: int, implementation: str
) -> Pair:
    height, width = sources[0].shape[3:]
    patches = height * width
    block = max(max(rows, _block_rows(sources[0])) // width, 1) * width
    fine = _move_from_last_frame(sources[0], features[0], implementation)
    coarse = _move_from_last_frame(sources[1], features[1], implementation)
    window = _Window((height, width), (sources[1].shape[3], sources[1].shape[4]))
    for first in range(0, patches, block):
        end = min(first + block, patches)
        pieces = []
        for start in range(first, end, rows):
            past = motion_rows(features[0], start, min(start + rows, end), implementation)
            pieces.append(_predicted(predict, past))
        future = torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]
        del pieces
        fine.absorb(future)
        resized = window.push(future)
        if resized.shape[2]:
            coarse.absorb(resized)
        del future
    return fine.frames(sources[0]), coarse.frames(sources[1])
