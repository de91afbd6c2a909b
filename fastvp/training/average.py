"""A moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

#: Buffers that are averaged with the parameters, because they describe what those parameters compute.
STATISTICS = ("running_mean", "running_var")


class WeightAverage:
    """An exponential average of the trained parameters and of BatchNorm's running statistics.

    Update n has the decay min(`decay`, n / (n + 9)), so the first weights are soon forgotten and a short
    run gains too. The count stays on the device, so a CUDA graph can hold `update`.

    Args:
        model: whose tensors are followed. They must stay on their device.
        decay: the share of the average that an update keeps, from 0 to below 1.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._live: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._live |= {name: x for name, x in model.named_buffers() if name.endswith(STATISTICS)}
        self._mean = self._flatten()
        self._updates = torch.zeros((), device=self._mean.device, dtype=torch.int64)

    @torch.no_grad()
    def _flatten(self) -> Tensor:
        flat = torch.cat([x.reshape(-1) for x in self._live.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([x.numel() for x in self._live.values()])
        return {name: part.view(x.shape) for (name, x), part in zip(self._live.items(), parts, strict=True)}

    @torch.no_grad()
    def _put(self, flat: Tensor) -> None:
        for name, part in self._split(flat).items():
            self._live[name].copy_(part)

    def state(self) -> dict[str, Tensor]:
        """The live count of updates, and each tensor's average."""
        return {"updates": self._updates} | {f"of.{name}": x for name, x in self._split(self._mean).items()}

    def update(self) -> None:
        """Move the average towards the model's present weights."""
        weight = (9 / (self._updates.add_(1) + 9)).clamp_min(1 - self.decay)
        self._mean.lerp_(self._flatten(), weight.to(self._mean.dtype))

    def apply(self) -> None:
        """Put the average into the model."""
        self._put(self._mean)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside the block, and its own weights again after it."""
        own = self._flatten()
        try:
            self.apply()
            yield
        finally:
            self._put(own)
