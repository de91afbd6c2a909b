"""What a user may set about a source of data."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any

SPLIT_CHOICES = ("auto", "video", "time", "official", "train", "test")


@dataclass(frozen=True)
class DataOptions:
    """`DataOptions(**json.loads(json.dumps(asdict(options))))` gives the same options back.

    Attributes:
        value_range: the values that become 0 and 1; a pair, or "LOW,HIGH".
        axes: an array's axis order, in the letters N (clip), T, C, H and W; without T, an array is one frame.
        array_key: the array of a file that holds several; a name, or a pattern with `*`.
        standardise: treat the data as a physical field, standardised by the training frames and never clipped.
        scale: a field's mean and standard deviation, in place of those of its training frames.
        split: one of `SPLIT_CHOICES`; "train" and "test" put everything in that split.
        split_seed: chooses the held-out videos, and Moving MNIST's clips.
        lists: the folder of the split lists or KTH's sequences file, if they are not with the data.
        cache: the folder of decoded stores; by default $FASTVP_CACHE, else fastvp/ in the user's cache.
        frame_stride: a clip takes every so many frames.
        scene_cuts: look for cuts between scenes, and let no clip cross one.
        mask_missing: mask every missing value. By default only cells that are always missing are masked,
            and frames that lack others are left out.
        frame_order: for file names that can be read in two ways: which of their numbers counts the frames,
            from "1"; or the order of their dates, "ymd", "dmy" or "mdy".
    """

    value_range: tuple[float, float] | None = None
    axes: str | None = None
    array_key: str | None = None
    standardise: bool = False
    scale: tuple[float, float] | None = None
    split: str = "auto"
    split_seed: int = 0
    lists: str | None = None
    cache: str | None = None
    frame_stride: int = 1
    scene_cuts: bool = False
    mask_missing: bool = False
    frame_order: str | None = None

    @property
    def is_field(self) -> bool:
        """Whether the options ask for standardised values. A scale does."""
        return self.standardise or self.scale is not None

    @property
    def sets_values(self) -> bool:
        """Whether the options change what 8-bit values mean."""
        return self.is_field or self.value_range not in (None, (0, 255))

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if self.value_range is not None:
            put("value_range", _pair(self.value_range, "--value-range", "LOW,HIGH"))
            if self.value_range[0] >= self.value_range[1]:
                raise ValueError(f"--value-range needs LOW below HIGH, got {self.value_range}")
            if self.is_field:
                raise ValueError("set --value-range, or --standardise and its --scale, not both")
        if self.scale is not None:
            put("scale", _pair(self.scale, "--scale", "MEAN,STD"))
            if self.scale[1] <= 0:
                raise ValueError(f"--scale needs a positive STD, got {self.scale}")
        if self.axes is not None:
            axes = re.sub(r"[\s,()]", "", str(self.axes)).upper().replace("B", "N")
            if len(set(axes)) != len(axes) or not set("THW" if "N" in axes else "HW") <= set(axes) <= set(
                "NTCHW"
            ):
                raise ValueError(
                    f"--axes takes H, W and optionally T, N (with T) and C, once each; got {self.axes!r}"
                )
            put("axes", axes)
        if self.array_key is not None:
            put("array_key", str(self.array_key))
        if isinstance(self.split, str):
            put("split", self.split.strip().lower())
        if self.split not in SPLIT_CHOICES:
            raise ValueError(f"--split is one of {', '.join(SPLIT_CHOICES)}; got {self.split!r}")
        if not isinstance(self.split_seed, int) or self.split_seed < 0:
            raise ValueError(f"--split-seed is a whole number from 0, got {self.split_seed!r}")
        if not isinstance(self.frame_stride, int) or self.frame_stride < 1:
            raise ValueError(f"--frame-stride is a whole number from 1, got {self.frame_stride!r}")
        if self.frame_order is not None:
            put("frame_order", str(self.frame_order).strip().lower())
            if not re.fullmatch(r"[1-9]\d?|ymd|dmy|mdy", self.frame_order):
                raise ValueError(
                    f"--frame-order is a number from 1, ymd, dmy or mdy; got {self.frame_order!r}"
                )
        for name in ("lists", "cache"):
            if (folder := getattr(self, name)) is not None:
                put(name, os.path.abspath(os.path.expanduser(folder)))


def _pair(value: Any, option: str, form: str) -> tuple[float, float]:
    try:
        first, second = map(
            float, re.split(r"\s*(?:,|:|\.\.|\s)\s*", value.strip()) if isinstance(value, str) else value
        )
    except (TypeError, ValueError):
        first = second = math.nan
    if not (math.isfinite(first) and math.isfinite(second)):
        raise ValueError(f"{option} takes two numbers, {form}; got {value!r}")
    return first, second
