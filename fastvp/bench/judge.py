"""Whether a result is right enough to be timed. The contract suite holds the ops to tighter limits."""

import math

import torch
from torch import Tensor

from fastvp.bench.contenders import is_ours

#: The relative error allowed in (outputs, gradients): in float32 on a CPU, in 16 bits or TF32, and for a baseline.
#: Gradients get more room, because they jump where rounding flips a ReLU.
EXACT, ROUNDED, LOOSE = (1e-3, 3e-2), (2e-2, 0.15), (0.1, 0.5)
#: A rounded result may also be this many times as far off as PyTorch's own in the same dtype.
STOCK_FACTOR = 3


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of the expected values, less their mean. NaN counts as infinite."""
    if got.shape != expected.shape:
        return math.inf
    scale = (expected - expected.mean() if expected.numel() > 1 else expected).norm(dtype=torch.float64)
    error = float((got - expected).norm(dtype=torch.float64) / scale.clamp(min=1e-300))
    return math.inf if math.isnan(error) else error


class Judge:
    """Compares each result with the first: the reference's, unless that did not fit."""

    def __init__(self, rounds: bool) -> None:
        """`rounds` says whether the case computes in 16 bits or TF32."""
        self.limits = ROUNDED if rounds else EXACT
        self.rounds = rounds
        self.truth: dict[str, Tensor] = {}
        self.stock: dict[str, float] = {}

    def __call__(self, contender: str, results: dict[str, Tensor]) -> tuple[float, str | None]:
        """The worst relative error, and what is wrong, if anything."""
        truth = self.truth or results
        errors = {name: relative_error(x, truth[name]) for name, x in results.items()}
        worst = max(errors.values())
        if worst < math.inf and not self.truth:
            self.truth = results
            self.limits = self.limits if contender == "reference" else LOOSE
        elif worst < math.inf and self.rounds and not self.stock and contender.startswith("eager"):
            self.stock = errors
        # PyTorch's own variants are turned away only if they are broken, as that weakens the baseline.
        limits = self.limits if is_ours(contender) else LOOSE
        for name, error in errors.items():
            limit = max(limits[name.startswith("gradient")], STOCK_FACTOR * self.stock.get(name, 0))
            if error > limit:
                return error, f"{name} is off by {error:.2g} of its size; the limit is {limit:.2g}"
        return worst, None
