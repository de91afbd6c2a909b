"""SIAM's settings and presets."""

from dataclasses import dataclass

from fastvp.models.base import check_counts
from fastvp.nn.mixers.modules import MIXERS, check_mixers


class _Following(int):
    """An `out_frames` that was not set, and so follows `in_frames` through `dataclasses.replace`."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # `asdict`, and so every saved config, holds a plain number


@dataclass(frozen=True)
class SIAMConfig:
    """The settings of a SIAM model. The defaults are those of `siam-mnist`."""

    channels: int = 1
    in_frames: int = 10
    #: As many as `in_frames` unless set. Fewer are cut from one pass, and more are rolled out.
    out_frames: int = _Following()
    #: Of the encoder, the decoder and the first DaMi block.
    width: int = 64
    #: Of the other DaMi blocks.
    translator_width: int = 64
    halvings: int = 2
    expansion: int = 4
    blocks: int = 8
    #: The mixers of each block, in order.
    mixers: tuple[str, ...] = MIXERS
    parallel: bool = False

    def __post_init__(self) -> None:
        check_counts(
            self, 1, "channels", "in_frames", "width", "translator_width", "halvings", "expansion", "blocks"
        )
        if isinstance(self.out_frames, _Following):
            object.__setattr__(self, "out_frames", _Following(self.in_frames))
        else:
            check_counts(self, 1, "out_frames")
        check_mixers(self.mixers)
        object.__setattr__(self, "mixers", tuple(self.mixers))
        if not isinstance(self.parallel, bool):
            raise ValueError(f"parallel must be true or false; got {self.parallel!r}")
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
