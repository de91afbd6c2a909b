"""The passes that training and prediction make through a preset, on seeded frames."""

from collections.abc import Callable

import torch

from fastvp.models.presets import PRESETS, create_model
from fastvp.runtime.precision import autocast


def preset_passes(
    preset: str, device: torch.device, dtype: torch.dtype, batch: int, size: tuple[int, int] | None = None
) -> Callable[[], None]:
    """A function that makes a training pass and an inference pass, each time through a new model."""

    def run() -> None:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = create_model(preset).to(device)
            clip = model.config.in_frames, model.config.channels, *(size or PRESETS[preset].size)
            frames = torch.rand(batch, *clip).to(device)
        with autocast(device, dtype):
            loss = model(frames).float().square().mean()
        loss.backward()
        with torch.no_grad(), autocast(device, dtype):
            model.eval()(frames)

    return run
