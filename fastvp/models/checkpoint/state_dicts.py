"""Finding a model's weights in what a training script saved."""

import re
from typing import Any

import torch
from torch import Tensor

_WEIGHTS = ("model_state_dict", "state_dict", "model")
#: A name with "ema" as one of its words, such as state_dict_ema or ema_model.
_EMA = r"(?:[a-z]+_)*ema(?:_[a-z]+)*"
_WRAPPERS = re.compile(rf"(?:(?:module|model|online_model|{_EMA})\.)*")
#: What `AveragedModel` and ema-pytorch count beside the weights.
_COUNTERS = ("n_averaged", "initted", "step")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _is_state_dict(saved: Any) -> bool:
    if not isinstance(saved, dict) or not saved:
        return False
    return all(isinstance(name, str) and isinstance(x, Tensor) for name, x in saved.items())


def _state_dicts(saved: Any) -> list[tuple[dict[str, Tensor], bool]]:
    """Each state dict, and whether its key says that it is an average."""
    if not isinstance(saved, dict):
        return []
    if _is_state_dict(saved):
        return [(saved, False)]
    found = [(saved[key], False) for key in _WEIGHTS if _is_state_dict(saved.get(key))][:1]
    averages = [key for key in saved if re.fullmatch(_EMA, str(key).lower()) and _is_state_dict(saved[key])]
    return found + [(saved[key], True) for key in averages]


def _check_stored(weights: dict[str, Tensor]) -> None:
    if not all(x.is_cpu and x.layout == torch.strided for x in weights.values()):
        raise ValueError("some of its tensors are sparse or hold no data")
    stored = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in weights.values()}
    if sum(x.nbytes for x in weights.values()) > sum(stored.values()):
        raise ValueError("its tensors' shapes claim more values than it stores")


def find_weights(saved: Any, ema: bool) -> dict[str, Tensor]:
    """The weights in a training checkpoint or a bare state dict, without the prefixes of any wrappers.

    Args:
        saved: What the file holds.
        ema: Whether to take the moving average. Otherwise that is taken only if there is nothing else.
    """
    plain: list[tuple[str, Tensor]] = []
    averaged: list[tuple[str, Tensor]] = []
    for state, is_average in _state_dicts(saved):
        is_average = is_average and not any(name.startswith("online_model.") for name in state)
        for full_name, x in state.items():
            full_name = full_name.replace("_orig_mod.", "")
            name = _WRAPPERS.sub("", full_name, count=1)
            prefix = full_name.removesuffix(name)
            if name not in _COUNTERS:
                in_average = is_average or "ema" in prefix or "n_averaged" in state
                (averaged if in_average else plain).append((name, x))
    if not plain and not averaged:
        raise ValueError("it holds no state dict: neither bare, nor under 'model_state_dict' or 'state_dict'")
    if ema and not averaged:
        raise ValueError("it holds no separate EMA weights")
    weights: dict[str, Tensor] = {}
    for name, x in averaged if ema or not plain else plain:
        if name in weights:
            raise ValueError(f"it holds two tensors for {name}")
        weights[name] = x
    # Many scripts average the parameters alone, and share the model's BatchNorm statistics.
    weights |= {name: x for name, x in plain if name.endswith(_STATISTICS) and name not in weights}
    _check_stored(weights)
    return weights
