"""One model's result in `fastvp eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastvp.data import Clips, Dataset, to_float
from fastvp.metrics.perceptual import Unavailable, load_lpips
from fastvp.models.base import VideoPredictor
from fastvp.runtime.memory import memory_advice
from fastvp.runtime.precision import dtype_name
from fastvp.training.compiling import compile_kernels
from fastvp.training.evaluation import measure_field, score
from fastvp.training.processes import Processes
from fastvp.training.progress import Display

#: The default batch holds about this many pixels over all of its frames, and at most this many clips.
BATCH_PIXELS, BATCH_CLIPS = {"cpu": 1 << 20, "cuda": 1 << 23}, 32


@dataclass(frozen=True)
class Scoring:
    """How every model of one command is scored.

    Attributes:
        processes: that share the clips.
        split: "test", "val" or "train".
        horizon: the frames to predict.
        dtype: that the models compute in.
        convention: a name in `CONVENTIONS`.
        lpips: whether LPIPS is wanted.
        lpips_weights: a file of AlexNet's weights, in place of the download.
        batch_size: the clips at once, or None to go by their size.
    """

    processes: Processes
    split: str
    horizon: int
    dtype: torch.dtype
    convention: str
    lpips: bool
    lpips_weights: Path | None
    batch_size: int | None

    def _lpips(self, clips: Clips, channels: int, is_field: bool) -> nn.Module:
        if not self.lpips:
            raise Unavailable("--no-lpips was given")
        if is_field or clips.masked:
            raise Unavailable(
                "it is for pictures, not fields" if is_field else "it can't leave masked cells out"
            )
        return load_lpips((channels, *clips.smallest), self.lpips_weights).to(self.processes.device)

    def run(self, model: VideoPredictor, data: Dataset) -> dict[str, Any]:
        """Score every clip of the split, showing progress. Returns what the JSON file holds."""
        config, device, shown = model.config, self.processes.device, self.processes.is_first
        clips, network, field = data.require(self.split), None, None
        reasons = {
            "ssim": "it needs frames with 7x7 valid pixels",
            "lpips": "another process could not load it",
        }
        try:
            network = self._lpips(clips, config.channels, bool(data.scale))
        except Unavailable as error:
            reasons["lpips"] = str(error)
        count, (height, width) = len(clips), max(clips.sizes, key=lambda size: size[0] * size[1])
        fitting = BATCH_PIXELS[device.type] // ((config.in_frames + self.horizon) * height * width)
        batch_size = self.batch_size or max(1, min(BATCH_CLIPS, fitting))
        advice = f"lower --batch-size (now {batch_size}), or " if batch_size > 1 else ""
        advice += f"lower --size (now {height}x{width}) or --frames (now {self.horizon})"
        if data.scale:
            with Display(shown, brief=True) as ranging:
                field = measure_field(
                    clips,
                    range(count),
                    data.scale,
                    lambda done: ranging.update(done, f"read {done:.0%}", count),
                )
        with memory_advice(device, f"To use less: {advice}"), torch.no_grad():
            sample = to_float(clips.batch([0] * min(batch_size, count)).to(device))
            compile_kernels(model.to(device), sample, config.in_frames, self.dtype, shown)
            del sample
        with Display(shown) as display, memory_advice(device, f"To use less: {advice}"):
            scores = score(
                self.processes,
                model,
                clips,
                range(count),
                in_frames=config.in_frames,
                horizon=self.horizon,
                batch_size=batch_size,
                dtype=self.dtype,
                field=field,
                convention=self.convention,
                lpips=network,
                after_batch=lambda done, *_: display.update(done, f"scored {done:.0%}", count),
            )
        model.cpu()
        means = scores["subsets"]["all"]["model"]
        return {
            "fingerprint": data.fingerprint,
            "split": self.split,
            "size": list(clips.sizes[0]) if len(clips.sizes) == 1 else "native",
            "in_frames": config.in_frames,
            "out_frames": self.horizon,
            "precision": dtype_name(self.dtype),
            "missing": {name: reason for name, reason in reasons.items() if means[name] is None},
            **scores,
        }
