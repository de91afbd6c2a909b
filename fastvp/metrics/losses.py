"""Training losses, and sums of them written as text."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from fastvp.metrics.frames import ssim_map, whole_windows

CHARBONNIER_EPSILON = 1e-3
#: Added to a clip's mean squared error before the logarithm: clips above 40 dB count less and less.
LOG_FLOOR = 1e-4


def _clip_means(values: Tensor, valid: Tensor | None) -> Tensor:
    """The mean of each clip's valid values."""
    values = values.reshape(len(values), -1)
    if valid is None:
        return values.mean(1)
    valid = valid.reshape(values.shape)
    return torch.where(valid, values, 0).sum(1) / valid.sum(1).clamp_min(1)


def _mse(predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    return _clip_means(torch.nn.functional.mse_loss(predicted, target, reduction="none"), valid)


def _l1(predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    return _clip_means((predicted - target).abs(), valid)


def _charbonnier(predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    return _clip_means(((predicted - target).square() + CHARBONNIER_EPSILON**2).sqrt(), valid)


def _log_mse(predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    return (_mse(predicted, target, valid) + LOG_FLOOR).log()


def _ssim(predicted: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    return _clip_means(1 - ssim_map(predicted, target), None if valid is None else whole_windows(valid))


#: Each gives one value a clip, so a batch has the same loss however it is split over passes and processes.
LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "mse": _mse,
    "l1": _l1,
    "charbonnier": _charbonnier,
    "log-mse": _log_mse,
    "ssim": _ssim,
}
_SPELLINGS = {name.replace("-", ""): name for name in LOSSES} | {"l2": "mse", "mae": "l1"}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_TERM = re.compile(rf"\s*(?:({_NUMBER})\s*\*?\s*)?([a-z][\w -]*?)\s*(?:\*\s*({_NUMBER})\s*)?(?:\+(?!$)|$)")


class Loss:
    """A weighted sum of the losses in `LOSSES`. `str` gives it back in one standard spelling.

    Args:
        text: names joined by `+`, each with an optional weight.

    Example:
        >>> loss = Loss("L1 + 0.2 * ssim")
        >>> frames = torch.rand(2, 1, 3, 16, 16)
        >>> str(loss), loss(frames, frames).shape
        ('l1+0.2*ssim', torch.Size([]))
    """

    def __init__(self, text: str) -> None:
        self.weights: dict[str, float] = {}
        rest = text.strip().lower()
        while rest or not self.weights:
            term = _TERM.match(rest)
            name = term and _SPELLINGS.get(re.sub(r"[ _-]", "", term[2]))
            if not term or not name:
                raise ValueError(
                    f"loss must be one of {', '.join(LOSSES)}, or a sum such as l1+0.2*ssim; got {text!r}"
                )
            self.weights[name] = self.weights.get(name, 0) + float(term[1] or 1) * float(term[3] or 1)
            rest = rest[term.end() :]
        if not 0 < sum(self.weights.values()) < math.inf:
            raise ValueError(f"a loss's weights must be finite, and not all 0; got {text!r}")

    def __str__(self) -> str:
        return "+".join(name if w == 1 else f"{w!r}*{name}" for name, w in self.weights.items())

    def __call__(self, predicted: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
        """The mean over clips.

        Args:
            predicted: (B, T, C, H, W).
            target: the same shape, finite everywhere.
            valid: booleans of the same shape, false for the cells to leave out.
        """
        terms = []
        for name, weight in self.weights.items():
            term = LOSSES[name](predicted, target, valid)
            terms.append(term if weight == 1 else weight * term)
        return sum(terms[1:], terms[0]).mean()
