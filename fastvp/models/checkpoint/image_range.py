"""Which `--img_range` a checkpoint of the MMVP authors' code was trained with. The file does not say."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastvp.models.mmvp.model import MMVP
from fastvp.ops.core.dispatch import backend

#: The offset and the gain of `MMVPConfig` that give the model each range: -0.5..0.5, or 0..255.
IMAGE_RANGES = {1: (0.5, 1.0), 255: (0.0, 255.0)}
#: A mean squared error of 0.1 would be 58 dB on 0..255, and one of 2 is beyond any miss on a range of 1.
_LOSS_OF_RANGE_1, _LOSS_OF_RANGE_255 = 0.1, 2.0


def _pictures(channels: int, side: int) -> Tensor:
    """Two images on 0..1, with detail at every scale as photographs have."""
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(2, channels, n, n, generator=generator, device="cpu") for n in (2, 4, 8, 16, 32))
    layers = [F.interpolate(x, (side, side), mode="bilinear") / x.shape[-1] ** 0.5 for x in noise]
    return (0.5 + 0.3 * torch.stack(layers).sum(0)).clamp(0, 1)


def _from_statistics(model: MMVP) -> int | None:
    """Compare the variance that the first BatchNorm recorded with what each range would give it.

    No norm comes before it, so the two differ by about 255 squared, and footage by far less.
    """
    first: Any = model.get_submodule("filters.0.0")
    recorded = float(first.norm.running_var.mean())
    initial = 0.9 ** max(0, int(first.norm.num_batches_tracked))  # the share that is still the starting 1
    if bool((first.norm.running_var == 1).all()):
        return 1  # never trained
    if initial < min(recorded, 1):
        recorded = (recorded - initial) / (1 - initial)
    pictures, variances = _pictures(model.config.channels, 4 * model.multiple), {}
    with torch.no_grad(), torch.autocast("cpu", enabled=False), backend("reference"):
        for name, (offset, gain) in IMAGE_RANGES.items():
            features = first.conv(model.encoder((pictures - offset) * gain)[2])
            variances[name] = float(features.var((0, 2, 3)).mean())
    if not (0 < variances[1] < variances[255] / 100 < math.inf and 0 < recorded < math.inf):
        return None
    # 0 at the variance of range 1, and 1 at that of range 255.
    position = math.log(recorded / variances[1]) / math.log(variances[255] / variances[1])
    return 1 if position < 0.3 else 255 if position > 0.5 else None


def _from_loss(loss: Any) -> int | None:
    if not isinstance(loss, float) or not 0 < loss < math.inf:
        return None
    return 1 if loss < _LOSS_OF_RANGE_1 else 255 if loss > _LOSS_OF_RANGE_255 else None


def infer_image_range(model: MMVP, notes: dict[Any, Any]) -> int:
    """1 or 255, or a ValueError that asks.

    Args:
        model: The loaded weights, on the CPU.
        notes: What the file holds beside them: the training loss, or the range that `fastvp export` wrote.
    """
    if isinstance(notes.get("img_range"), int) and notes["img_range"] in IMAGE_RANGES:
        return notes["img_range"]
    found = (_from_statistics(model) if model.config.filter_block else None) or _from_loss(notes.get("loss"))
    if found is None:
        raise ValueError(
            "it does not show whether it was trained with --img_range 1 (the authors' default) or 255. "
            "Say which: fastvp.load(path, img_range=1), or convert it once with "
            "`fastvp export FILE --img-range 1 --to fastvp --out model.safetensors`"
        )
    return found
