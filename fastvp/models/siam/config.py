"""SIAM's settings and presets."""

from dataclasses import dataclass

from fastvp.models.settings import check_counts, check_flags
from fastvp.nn.mixers.modules import MIXERS, check_mixers


@dataclass(frozen=True)
class SIAMConfig:
    """The settings of a SIAM. The defaults are those of `siam-mnist`.

    Attributes:
        channels: Of each frame.
        in_frames: The number of observed frames, T.
        out_frames: The number predicted. None becomes T. Fewer are cut from one pass, and more are rolled out.
        width: Of the encoder, the decoder and the first DaMi block.
        translator_width: Of the other DaMi blocks.
        halvings: How often the encoder halves the height and the width.
        expansion: How many times wider than its block a mixer is inside.
        blocks: The number of DaMi blocks.
        mixers: The mixers of each block, in order: any of "spatial", "spatiotemporal" and "temporal".
        parallel: Whether a block adds up its mixers' branches, instead of running them in a row.
        recompute: Whether training keeps less for backward, and computes it again.
    """

    channels: int = 1
    in_frames: int = 10
    out_frames: int = None  # type: ignore[assignment]  # always a number once built
    width: int = 64
    translator_width: int = 64
    halvings: int = 2
    expansion: int = 4
    blocks: int = 8
    mixers: tuple[str, ...] = MIXERS
    parallel: bool = False
    recompute: bool = False

    def __post_init__(self) -> None:
        check_counts(
            self, 1, "channels", "in_frames", "width", "translator_width", "halvings", "expansion", "blocks"
        )
        if self.out_frames is None:
            object.__setattr__(self, "out_frames", self.in_frames)
        check_counts(self, 1, "out_frames")
        check_mixers(self.mixers)
        object.__setattr__(self, "mixers", tuple(self.mixers))
        check_flags(self, "parallel", "recompute")
        if self.width % 2:
            raise ValueError(f"width must be even, for GroupNorm's 2 groups; got {self.width}")
        for name in ("width", "translator_width"):
            if "spatiotemporal" in self.mixers and getattr(self, name) * self.expansion < 8:
                raise ValueError(
                    f"{name} times expansion must be at least 8, as the spatiotemporal mixer filters eighths "
                    f"of it; got {getattr(self, name)} x {self.expansion}"
                )


#: Each preset's config, and the frame size of its data set.
PRESETS: dict[str, tuple[SIAMConfig, tuple[int, int]]] = {
    "siam-mnist": (SIAMConfig(), (64, 64)),
    "siam-taxibj": (SIAMConfig(channels=2, in_frames=4, width=32, halvings=1, expansion=1), (32, 32)),
    "siam-weather": (
        SIAMConfig(in_frames=12, width=32, translator_width=32, halvings=1, expansion=1),
        (32, 64),
    ),
    "siam-human": (SIAMConfig(channels=3, in_frames=4, translator_width=128), (256, 256)),
}
