"""The settings of `mmvp-local`."""

from dataclasses import dataclass

from fastvp.models.settings import check_counts

_MOST = {"in_frames": 16, "levels": 8, "radius": 8}


@dataclass(frozen=True)
class LocalMMVPConfig:
    """The defaults are `mmvp-local`.

    Attributes:
        channels: The channels of a frame. No weight depends on it.
        in_frames: The observed frames, from 3 to 16.
        out_frames: The predicted frames. Each after the first is predicted from those before it.
        width: The channels of the motion predictor.
        blocks: Its dense blocks, at each of its two scales.
        feature_width: The channels of the features whose motion matrices it reads.
        radius: The radius of those matrices' window, in cells of 4 pixels, up to 8.
        enhancer_width: The channels of the network that weighs the composed images.
        levels: How often tracking halves the frames, from 2 to 8. It follows up to about 3 * 2^levels pixels a
            frame. No weight depends on it.
    """

    channels: int = 3
    in_frames: int = 4
    out_frames: int = 1
    width: int = 32
    blocks: int = 1
    feature_width: int = 16
    radius: int = 2
    enhancer_width: int = 16
    levels: int = 4

    def __post_init__(self) -> None:
        check_counts(self, 1, "channels", "out_frames", "blocks", "feature_width", "radius")
        check_counts(self, 2, "width", "enhancer_width", "levels")
        check_counts(self, 3, "in_frames")
        for name, most in _MOST.items():
            if getattr(self, name) > most:
                raise ValueError(f"{name} must be at most {most}; got {getattr(self, name)}")


PRESETS = {"mmvp-local": (LocalMMVPConfig(), (256, 256))}
