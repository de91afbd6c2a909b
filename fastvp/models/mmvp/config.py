"""MMVP's settings and presets."""

import math
from dataclasses import dataclass

from fastvp.models.settings import check_counts, check_flags
from fastvp.nn.predictor.module import check_lengths

SOURCES = ("frames", "f0", "f1")


@dataclass(frozen=True)
class MMVPConfig:
    """The settings of an MMVP. The defaults are those of `mmvp-ucf`.

    Attributes:
        channels: Of each frame.
        in_frames: The number of observed frames, T.
        out_frames: The number of frames that one pass predicts, T'.
        width: The encoder's first width. Its features f0 to f3 have 1, 2, 4 and 8 times as many channels.
        motion_width: The matrix predictor's width.
        downsample: The three down blocks' factors, each 2 or 4, after a pixel-unshuffle by 2.
        predictor: "unet", which maps 4 frames to 1, or "direct", which maps 2 or more to any number.
        filter_block: Whether f2 and f3 are filtered before the motion matrices compare them.
        filter_width: Of the fine grid's filter block, `width` by default. The coarse one is twice as wide.
        enhancer_width: `width // 2` by default.
        sources: What is composed beside f2 and f3: any of "frames", "f0" and "f1".
        encoder_blocks: The number of RRDBs in the encoder.
        decoder_blocks: The number of RRDBs in the decoder.
        enhancer_blocks: The number of RRDBs in the enhancer.
        offset: Subtracted from the frames, and added to the output.
        recompute: Whether training keeps less for backward, and computes it again.
        gain: Multiplies the frames after the offset, and divides the output.
    """

    channels: int = 3
    in_frames: int = 4
    out_frames: int = 1
    width: int = 32
    motion_width: int = 8
    downsample: tuple[int, int, int] = (2, 4, 2)
    predictor: str = "unet"
    filter_block: bool = True
    filter_width: int | None = None
    enhancer_width: int | None = None
    sources: tuple[str, ...] = ("frames", "f1")
    encoder_blocks: int = 2
    decoder_blocks: int = 2
    enhancer_blocks: int = 2
    offset: float = 0.5
    recompute: bool = False
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_counts(self, 1, "channels", "in_frames", "out_frames", "motion_width")
        check_counts(self, 0, "encoder_blocks", "decoder_blocks", "enhancer_blocks")
        check_counts(self, 4 if self.enhancer_width is None else 2, "width")
        if self.filter_width is not None:
            check_counts(self, 1, "filter_width")
        if self.enhancer_width is not None:
            check_counts(self, 2, "enhancer_width")
        check_lengths(self.predictor, self.in_frames, self.out_frames)
        check_flags(self, "filter_block", "recompute")
        if type(self.offset) not in (int, float) or not math.isfinite(self.offset):
            raise ValueError(f"offset must be a finite number; got {self.offset!r}")
        if type(self.gain) not in (int, float) or not 0 < self.gain < math.inf:
            raise ValueError(f"gain must be a positive, finite number; got {self.gain!r}")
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
