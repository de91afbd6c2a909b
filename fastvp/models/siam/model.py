"""SIAM: a per-frame encoder, a translator of DaMi blocks and a per-frame decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.per_image import is_per_image
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.frame_layer import FrameLayer
from fastvp.models.window import keep_last
from fastvp.nn.mixers.modules import DaMiBlock
from fastvp.nn.mixers.pointwise import convolve_stacked


class Encoded(NamedTuple):
    """Frames as the rest of the model reads them, each (B, T, width, h, w)."""

    skip: Tensor  # the first layer's output, which the last layer's input takes in
    latent: Tensor


class SIAM(VideoPredictor):
    """Predicts frames by alternating spatial, spatiotemporal and temporal mixers over encoded frames.

    Args:
        config: The settings.

    Example:
        >>> model = fastvp.SIAM(fastvp.SIAMConfig(in_frames=4, width=16, translator_width=16, blocks=2))
        >>> model(torch.rand(2, 4, 1, 32, 32)).shape
        torch.Size([2, 4, 1, 32, 32])
    """

    config: SIAMConfig

    def __init__(self, config: SIAMConfig) -> None:
        super().__init__()
        if not isinstance(config, SIAMConfig):
            raise TypeError(f"config must be a SIAMConfig; got {type(config).__name__}")
        self.config = config
        narrow, wide, frames = config.width, config.translator_width, config.in_frames
        layers = range(2 * config.halvings)
        self.encoder = nn.ModuleList(
            FrameLayer(narrow if i else config.channels, narrow, stride=1 + i % 2) for i in layers
        )
        self.blocks = nn.ModuleList(
            DaMiBlock(
                wide if i else narrow,
                frames,
                config.expansion,
                config.mixers,
                config.parallel,
                recompute=config.recompute,
            )
            for i in range(config.blocks)
        )
        resized = narrow != wide
        self.widen = nn.Conv2d(frames * narrow, frames * wide, 1) if resized else None
        self.narrow = nn.Conv2d(frames * wide, frames * narrow, 1) if resized else None
        self.decoder = nn.ModuleList(FrameLayer(narrow, narrow, upscale=2 - i % 2) for i in layers)
        self.readout = nn.Conv2d(narrow, config.channels, 1)

    @property
    def multiple(self) -> int:
        return 2**self.config.halvings

    def _translate(self, x: Tensor) -> Tensor:
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == 0 and self.widen is not None:
                x = convolve_stacked(x, self.widen)
        return x if self.narrow is None else convolve_stacked(x, self.narrow)

    def _encode(self, frames: Tensor) -> Encoded:
        clips, (first, *others) = frames.shape[:2], self.encoder
        x = skip = first(frames.flatten(0, 1))
        for layer in others:
            x = layer(x)
        return Encoded(skip.unflatten(0, clips), x.unflatten(0, clips))

    def _advance(self, encoded: Encoded) -> Tensor:
        """T encoded frames to the next T frames."""
        skip, x = encoded
        del encoded
        *decoder, merging, last = self.decoder
        x = self._translate(x.transpose(1, 2)).transpose(1, 2).flatten(0, 1)
        for layer in decoder:
            x = layer(x)
        return self.readout(last(merging(x, skip.flatten(0, 1)))).unflatten(0, skip.shape[:2])

    def _continue(self, first: Tensor) -> Tensor:
        """`out_frames` frames, given the first T."""
        passes, wanted = [first], self.config.out_frames
        while len(passes) * self.config.in_frames < wanted:
            passes.append(self._advance(self._encode(passes[-1])))
        return (torch.cat(passes, 1) if len(passes) > 1 else first)[:, :wanted]

    def predict(self, frames: Tensor) -> Tensor:
        return self._continue(self._advance(self._encode(frames)))

    def can_remember(self) -> bool:
        return is_per_image(self.encoder, FrameLayer)

    def observe(self, frames: Tensor, memory: Encoded | None) -> Encoded:
        new, count = self._encode(frames), self.config.in_frames
        if memory is None:
            return new
        return Encoded(keep_last(memory.skip, new.skip, count), keep_last(memory.latent, new.latent, count))

    def predict_from(self, memory: Encoded) -> Tensor:
        return self._continue(self._advance(memory))
