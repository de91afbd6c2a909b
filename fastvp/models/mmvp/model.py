"""MMVP: motion-matrix-based video prediction (Zhong et al., ICCV 2023)."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor, pad_frames
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.frame_networks import Decoder, Encoder, Enhancer
from fastvp.models.mmvp.grids import from_grid, to_grid
from fastvp.nn.predictor.module import ConvNorm, MatrixPredictor
from fastvp.ops.composition.stream_compose import compose_grids, stream_compose
from fastvp.ops.core.checks import check_tensor, compute_dtype
from fastvp.ops.core.dispatch import reference_only
from fastvp.ops.motion.motion_matrices import motion_matrices

#: Inference holds no layer of the predictor, and no group of frames in the encoder, with more values than this.
BUDGET = 2**26


class Matrices(NamedTuple):
    """The fine grid's logits, before any softmax. Entry (p, q) takes patch p to patch q of the next frame."""

    past: Tensor  # (B, T - 1, N, N)
    future: Tensor  # (B, T', N, N)
    grid: tuple[int, int]


def _filter(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(ConvNorm(inputs, width), ConvNorm(width, width), ConvNorm(width, width))


class MMVP(VideoPredictor):
    """Predicts how patches move, moves the observed frames' features that way, and decodes them.

    `predictor` replaces the matrix predictor. It is called as `predictor(logits, grid)` and maps
    (B, T - 1, N, N) to (B, T', N, N). If its `independent_rows` is true, inference may give it a few rows at
    a time.
    """

    config: MMVPConfig

    def __init__(self, config: MMVPConfig | None = None, predictor: nn.Module | None = None) -> None:
        super().__init__()
        self.config = config = MMVPConfig() if config is None else config
        if not isinstance(config, MMVPConfig):
            raise TypeError(f"config must be an MMVPConfig; got {type(config).__name__}")
        self.encoder = Encoder(config)
        width = config.filter_width or config.width
        self.filters = nn.ModuleList(
            _filter(4 * config.width << k, width << k) if config.filter_block else nn.Identity()
            for k in (0, 1)
        )
        if predictor is None:
            lengths = config.in_frames, config.out_frames
            predictor = MatrixPredictor(config.motion_width, config.predictor, *lengths, config.recompute)
        self.predictor = predictor
        self.decoder = Decoder(config)
        self.enhancer = Enhancer(config)

    @property
    def multiple(self) -> int:
        return 2 * math.prod(self.config.downsample)

    def matrices(self, frames: Tensor) -> Matrices:
        """The matrix predictor's input and output for frames (B, T, C, H, W)."""
        self.check_frames(frames)
        fine = self._encode(pad_frames(frames, self.multiple))[1][0]
        past, grid = motion_matrices(fine), (fine.shape[3], fine.shape[4])
        return Matrices(past, self._future(past, grid), grid)

    def predict(self, frames: Tensor) -> Tensor:
        sources, features, shapes = self._encode(frames)
        fine, coarse = (x.flatten(0, 1) for x in self._compose(sources, features))
        del sources, features
        names = (*self.config.sources, "f2")

        def decode(fine: Tensor, coarse: Tensor) -> Tensor:
            parts = {name: x[0] for name, x in zip(names, from_grid(fine[None], shapes), strict=True)}
            image = self.decoder(coarse, [parts.get(name) for name in ("f2", "f1", "f0")])
            return self.enhancer(image, parts.get("frames"))

        step = self._images_at_once(frames)
        if step is None:
            images = decode(fine, coarse)
        else:
            images = torch.cat(
                [decode(*pair) for pair in zip(fine.split(step), coarse.split(step), strict=True)]
            )
        return (
            images.unflatten(0, (len(frames), self.config.out_frames)).to(frames.dtype) + self.config.offset
        )

    def _bounded(self) -> bool:
        """Whether this pass keeps nothing for backward, and may work in pieces."""
        return not torch.is_grad_enabled() and not reference_only()

    def _images_at_once(self, frames: Tensor) -> int | None:
        """How many images go through a per-frame network together, or None for all."""
        if not self._bounded():
            return None
        step = max(1, BUDGET // (self.config.width * frames.shape[3] * frames.shape[4]))
        return step if step < frames.shape[0] * max(self.config.in_frames, self.config.out_frames) else None

    def _encode(self, frames: Tensor) -> tuple[tuple[Tensor, Tensor], list[Tensor], list[torch.Size]]:
        """Each grid's sources, each grid's filtered features, and the shapes of the fine grid's sources."""
        images = (frames - self.config.offset).flatten(0, 1).to(compute_dtype(frames))
        if not reference_only():
            images = images.movedim(1, -1).contiguous().movedim(-1, 1)
        shapes: list[torch.Size] = []

        def encode(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            f0, f1, f2, f3 = self.encoder(images)
            named = {"frames": images, "f0": f0, "f1": f1}
            sources = [*(named[name] for name in self.config.sources), f2]
            shapes[:] = [x.shape[1:] for x in sources]
            return to_grid([x[None] for x in sources], (f2.shape[2], f2.shape[3]))[0], f2, f3

        step = self._images_at_once(frames)
        if step is None:
            fine, f2, f3 = encode(images)
        else:
            fine, f2, f3 = (torch.cat(parts) for parts in zip(*map(encode, images.split(step)), strict=True))
        clips = frames.shape[:2]
        features = [block(x).unflatten(0, clips) for block, x in zip(self.filters, (f2, f3), strict=True)]
        return (fine.unflatten(0, clips), f3.unflatten(0, clips)), features, shapes

    def _future(self, past: Tensor, grid: tuple[int, int]) -> Tensor:
        future: Tensor = self.predictor(past, grid)
        check_tensor(
            "the predictor's output", future, (past.shape[0], self.config.out_frames, *past.shape[2:])
        )
        return future

    def _compose(self, sources: tuple[Tensor, Tensor], features: list[Tensor]) -> tuple[Tensor, Tensor]:
        fine, coarse = features
        grid, patches = (fine.shape[3], fine.shape[4]), fine.shape[3] * fine.shape[4]
        predict = partial(self._future, grid=grid)
        if self._bounded() and getattr(self.predictor, "independent_rows", False):
            frames = max(self.config.in_frames - 1, self.config.out_frames)
            rows = max(1, BUDGET // max(1, len(fine) * frames * self.config.motion_width * patches))
            if rows < patches:
                return stream_compose(sources, (fine, coarse), predict, rows)
        return compose_grids(sources, (fine, coarse), predict)
