"""Scoring a model on clips, for validation and for `fastvp eval`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fastvp.data import Clips, Scale, to_float
from fastvp.metrics import Field, Scorer
from fastvp.models.base import VideoPredictor
from fastvp.runtime.precision import autocast
from fastvp.training.batches import prefetch

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def _field(clips: Clips, groups: list[Sequence[int]], scale: Scale) -> Field:
    low, high = torch.inf, -torch.inf
    for group in groups:
        least, most = clips.batch(group).aminmax()
        low, high = min(low, float(least)), max(high, float(most))
    return Field(scale.std, low, high)


@torch.no_grad()
def score(
    fabric: "Fabric",
    model: VideoPredictor,
    clips: Clips,
    indices: Sequence[int],
    *,
    horizon: int,
    batch_size: int,
    dtype: torch.dtype,
    scale: Scale | None,
    convention: str = "standard",
    lpips: nn.Module | None = None,
    after_batch: Callable[[float, Tensor, Tensor], None] | None = None,
) -> dict[str, Any]:
    """`Scorer.result()` over the clips at `indices`. Each batch goes to one process, and none is padded.

    `after_batch` gets the fraction done, the predictions and the targets.
    """
    groups = [indices[first : first + batch_size] for first in range(0, len(indices), batch_size)]
    field = _field(clips, groups, scale) if scale else None
    scorer = Scorer(horizon, convention, device=fabric.device, field=field, lpips=lpips)
    own = groups[fabric.global_rank :: fabric.world_size]
    training = model.training
    model.eval()
    for done, batch in enumerate(prefetch(clips.batch, own, fabric.device), 1):
        frames, targets = to_float(batch).split([model.config.in_frames, horizon], 1)
        with autocast(fabric.device, dtype):
            predicted = model(frames, horizon)
        scorer.update(frames[:, -1], predicted, targets)
        if after_batch:
            after_batch(done / len(own), predicted, targets)
    model.train(training)
    if fabric.world_size > 1:
        torch.distributed.all_reduce(scorer.sums)
    return scorer.result()
