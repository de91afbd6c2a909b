"""MMVP's settings and presets."""

import math
from dataclasses import dataclass

from fastvp.models.base import check_counts
from fastvp.nn.predictor.module import check_lengths

SOURCES = ("frames", "f0", "f1")


@dataclass(frozen=True)
class MMVPConfig:
    """The defaults are `mmvp-ucf`. docs/mmvp.md describes each setting."""

    channels: int = 3
    in_frames: int = 4
    out_frames: int = 1
    width: int = 32
    motion_width: int = 8
    downsample: tuple[int, int, int] = (2, 4, 2)
    predictor: str = "unet"
    filter_block: bool = True
    filter_width: int | None = None  # of the fine grid's filter block; `width` unless given
    enhancer_width: int | None = None  # `width // 2` unless given
    sources: tuple[str, ...] = ("frames", "f1")  # composed beside f2 and f3
    encoder_blocks: int = 2
    decoder_blocks: int = 2
    enhancer_blocks: int = 2
    offset: float = 0.5
    recompute: bool = False

    def __post_init__(self) -> None:
        check_counts(self, 1, "channels", "in_frames", "out_frames", "motion_width")
        check_counts(self, 0, "encoder_blocks", "decoder_blocks", "enhancer_blocks")
        check_counts(self, 4 if self.enhancer_width is None else 2, "width")
        if self.filter_width is not None:
            check_counts(self, 1, "filter_width")
        if self.enhancer_width is not None:
            check_counts(self, 2, "enhancer_width")
        check_lengths(self.predictor, self.in_frames, self.out_frames)
        for name in ("filter_block", "recompute"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false; got {getattr(self, name)!r}")
        if type(self.offset) not in (int, float) or not math.isfinite(self.offset):
            raise ValueError(f"offset must be a finite number; got {self.offset!r}")
        factors = self.downsample
        if (
            not isinstance(factors, list | tuple)
            or len(factors) != 3
            or any(f not in (2, 4) for f in factors)
        ):
            raise ValueError(f"downsample must be three factors, each 2 or 4; got {factors!r}")
        if not isinstance(self.sources, list | tuple) or any(name not in SOURCES for name in self.sources):
            raise ValueError(f"sources must be a list drawn from {', '.join(SOURCES)}; got {self.sources!r}")
        object.__setattr__(self, "downsample", tuple(int(factor) for factor in factors))
        object.__setattr__(self, "sources", tuple(name for name in SOURCES if name in self.sources))


def _direct(out_frames: int, width: int, motion_width: int) -> MMVPConfig:
    return MMVPConfig(1, 10, out_frames, width, motion_width, (2, 2, 2), "direct")


PRESETS = {
    "mmvp-ucf": (MMVPConfig(), (512, 512)),
    "mmvp-ucf-mini": (MMVPConfig(width=16), (512, 512)),
    "mmvp-kth": (_direct(20, 16, 96), (128, 128)),
    "mmvp-mnist": (_direct(10, 32, 192), (64, 64)),
}
