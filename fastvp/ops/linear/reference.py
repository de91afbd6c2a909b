"""Linear layers with ReLUs between them, in plain PyTorch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def mlp(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], residual: Tensor | None) -> Tensor:
    for index, weight in enumerate(weights):
        x = F.linear(x.relu() if index else x, weight, biases[index] if biases else None)
    return x if residual is None else residual + x
