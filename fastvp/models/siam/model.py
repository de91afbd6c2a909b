"""SIAM: a per-frame encoder, a translator of DaMi blocks and a per-frame decoder."""

import torch
from torch import Tensor, nn

from fastvp.models.base import VideoPredictor
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.frame_layer import FrameLayer
from fastvp.nn.mixers.modules import DaMiBlock
from fastvp.nn.mixers.pointwise import convolve_stacked


class SIAM(VideoPredictor):
    """Predicts frames by alternating spatial, spatiotemporal and temporal mixers over encoded frames."""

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
            DaMiBlock(wide if i else narrow, frames, config.expansion, config.mixers, config.parallel)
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

    def _advance(self, frames: Tensor) -> Tensor:
        """T frames to the next T."""
        clips, (first, *encoder), (*decoder, merging, last) = frames.shape[:2], self.encoder, self.decoder
        x = skip = first(frames.flatten(0, 1))
        for layer in encoder:
            x = layer(x)
        x = self._translate(x.unflatten(0, clips).transpose(1, 2)).transpose(1, 2).flatten(0, 1)
        for layer in decoder:
            x = layer(x)
        return self.readout(last(merging(x, skip))).unflatten(0, clips)

    def predict(self, frames: Tensor) -> Tensor:
        passes, wanted = [self._advance(frames)], int(self.config.out_frames)
        while len(passes) * self.config.in_frames < wanted:
            passes.append(self._advance(passes[-1]))
        return (torch.cat(passes, 1) if len(passes) > 1 else passes[0])[:, :wanted]
