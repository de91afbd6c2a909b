"""Scoring a model on clips, for validation and for `fastvp eval`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.data import Clips, Scale, to_float
from fastvp.metrics import Field, Scorer
from fastvp.runtime.precision import autocast
from fastvp.training.batches import prefetch
from fastvp.training.processes import Processes
from fastvp.training.rollout import fill_masked, roll_out


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients. Afterwards each layer is in the mode that it had."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def measure_field(
    clips: Clips, indices: Sequence[int], scale: Scale, after_clip: Callable[[float], None] | None = None
) -> Field:
    """The range of a physical field's clips, which PSNR and SSIM take for 0..1.

    Args:
        clips: standardised by `scale`.
        indices: the clips that will be scored.
        scale: the field's mean and deviation.
        after_clip: gets the fraction done.
    """
    low, high = torch.inf, -torch.inf
    for done, index in enumerate(indices, 1):
        clip = clips.batch([index], fill=torch.nan)
        values = clip[~clip.isnan()] if clips.masked else clip
        if values.numel():
            low, high = min(low, float(values.min())), max(high, float(values.max()))
        if after_clip:
            after_clip(done / len(indices))
    return Field(scale.std, low, high)


def score(
    processes: Processes,
    model: nn.Module,
    clips: Clips,
    indices: Sequence[int],
    *,
    in_frames: int,
    horizon: int,
    batch_size: int,
    dtype: torch.dtype,
    field: Field | None,
    convention: str = "standard",
    lpips: nn.Module | None = None,
    workers: int | None = None,
    after_batch: Callable[[float, Tensor, Tensor], None] | None = None,
) -> dict[str, Any]:
    """`Scorer.result()` over some clips. Each batch goes to one process, and none is padded.

    Args:
        processes: all of them must call this.
        model: on this process's device.
        clips: of `in_frames` + `horizon` frames, and of any sizes. Masked cells are left out.
        indices: the clips to score.
        in_frames: the frames that the model observes.
        horizon: the frames to predict.
        batch_size: the most clips at once.
        dtype: that the model computes in.
        field, convention, lpips: as `Scorer` takes them.
        workers: as `prefetch` takes it.
        after_batch: gets the fraction done, the predictions and the targets.
    """
    device = processes.device
    scorer = Scorer(horizon, convention, device=device, field=field, lpips=lpips)
    own = clips.groups(indices, batch_size)[processes.rank :: processes.count]
    batches = prefetch(partial(clips.batch, fill=torch.nan), own, device, workers)
    with evaluating(model), closing(batches):
        for done, batch in enumerate(batches, 1):
            frames, targets = to_float(batch).split([in_frames, horizon], 1)
            missing = valid = None
            if clips.masked:
                frames, targets, missing, valid = fill_masked(frames, targets)
            with autocast(device, dtype):
                predicted = roll_out(model, frames, targets, missing)
            scorer.update(frames[:, -1], predicted, targets, valid)
            if after_batch:
                after_batch(done / len(own), predicted, targets)
    if processes.count > 1:
        torch.distributed.all_reduce(scorer.sums)
    return scorer.result()
