"""PyTorch's .pt files, through its loader that builds only tensors and plain containers."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastvp.data.containers.array import Array, Fetch


def arrays(file: Path) -> list[Array]:
    @contextmanager
    def load(key: str) -> Iterator[Fetch]:
        tensor = _load(file)[key]
        yield lambda index: _as_numpy(tensor[index])

    return [
        Array(file, key, tuple(tensor.shape), _as_numpy(tensor.new_empty(0)).dtype, partial(load, key))
        for key, tensor in _load(file).items()
    ]


def _load(file: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise ValueError("it holds objects other than tensors, and loading those could run code") from None
    except (EOFError, LookupError, RuntimeError) as error:
        raise ValueError("it is damaged, or not a PyTorch file") from error
    return dict(_tensors(content))


def _tensors(node: Any, key: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor) and node.layout == torch.strided and not (node.is_quantized or node.is_meta):
        yield key, node
    elif isinstance(node, dict | list | tuple):
        for name, inner in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _tensors(inner, f"{key}/{name}".lstrip("/"))


def _as_numpy(tensor: Tensor) -> np.ndarray:
    narrow = tensor.is_floating_point() and tensor.itemsize < 4  # NumPy has no bfloat16
    return (tensor.float() if narrow else tensor).detach().numpy().copy()
