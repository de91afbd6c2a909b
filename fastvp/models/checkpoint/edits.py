"""Whether a config and a state dict say all that there is to say about a model.

A file holds no code, so `load` builds the stock model of the file's config. Before anything is saved, the model
is compared with that one, layer by layer.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from fastvp.models.base import VideoPredictor
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import KINDS, Config, build, kind_of
from fastvp.nn.fusion import own_class

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)
#: Settings that change how a layer trains, and never what it predicts.
_FREE = {"training", "momentum", "recompute", "training_size", "_compiled_call_impl"}
_BOOKKEEPING = set(vars(nn.Module()))
#: What Python gives every class, and what a subclass may define without changing a built model's results.
_HARMLESS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__annotate_func__"),
    *("__annotations_cache__", "__firstlineno__", "__static_attributes__", "__slotnames__", "_observes"),
    *(
        "__init__",
        "__new__",
        "__init_subclass__",
        "__repr__",
        "extra_repr",
        "_save_pretrained",
        "training_size",
    ),
}
_PLAIN = (Tensor, nn.Parameter, type(None))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_hooks", "_state_dict_pre_hooks")


def unwrapped(model: Any) -> Any:
    """The module inside any wrappers of `torch.compile`, data parallelism and weight averaging."""
    while True:
        if hasattr(model, "_orig_mod"):
            inner = model._orig_mod
        elif type(model) in _WRAPPERS:
            inner = model.module
        else:
            return model
        if _has_hooks(model):  # they would be left behind
            return model
        model = inner


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name) for name in _HOOKS)


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's live tensors, under the names that they have when no part is compiled."""
    return {name.replace("_orig_mod.", ""): x for name, x in model.state_dict().items()}


def stock_model(config: Config, predictor: nn.Module | None = None, device: str = "meta") -> VideoPredictor:
    """A model to load into or to compare with. The random state is left alone."""
    with torch.random.fork_rng(devices=[]), torch.device(device):
        if predictor is None:
            return build(config)
        if not isinstance(config, MMVPConfig):
            raise ValueError(f"predictor= is for MMVP, and this is a {kind_of(config).model.__name__}")
        return MMVP(config, predictor)


def tensor_differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str:
    """How a set of tensors differs from a model's, or nothing."""
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, x in found.items():
        if name not in wanted:
            faults.append(f"{name!r} is unexpected")
        elif x.shape != wanted[name].shape:
            faults.append(f"{name} has shape {tuple(x.shape)}, not {tuple(wanted[name].shape)}")
        elif x.is_floating_point() != wanted[name].is_floating_point():
            faults.append(f"{name} has dtype {x.dtype}, not {wanted[name].dtype}")
    return "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")


def _class_difference(layer: nn.Module, stock: nn.Module) -> str | None:
    kind, wanted = own_class(layer), type(stock)
    if kind is nn.SyncBatchNorm and isinstance(stock, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
        return None
    if not issubclass(kind, wanted):
        return f"is a {kind.__name__}, not a {wanted.__name__}"
    for base in kind.__mro__:
        for name in () if base in wanted.__mro__ else vars(base):
            if name not in _HARMLESS and hasattr(wanted, name):
                return f"is a {kind.__name__}, which overrides {name}"
    return None


def _same(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Tensor):
        return (
            isinstance(value, Tensor)
            and not wanted.is_meta
            and torch.equal(value.cpu(), wanted.to(value.dtype))
        )
    if isinstance(value, list) and isinstance(wanted, tuple):
        value = tuple(value)
    return not isinstance(value, Tensor) and (value == wanted) is True


def _own_difference(layer: nn.Module, stock: nn.Module) -> str | None:
    """How one module differs from the stock one, leaving its children and its saved tensors aside."""
    if fault := _class_difference(layer, stock):
        return fault
    if _has_hooks(layer):
        return "has hooks"
    for name in vars(layer).keys() - vars(stock).keys() - _FREE - _BOOKKEEPING:
        if hasattr(type(stock), name):
            return f"has its own {name}"
    for name in sorted(vars(stock).keys() - _FREE - _BOOKKEEPING | stock._non_persistent_buffers_set):
        value, wanted = getattr(layer, name, None), getattr(stock, name)
        if not _same(value, wanted):
            return (
                f"has another {name}"
                if isinstance(wanted, Tensor)
                else f"has {name}={value!r}, not {wanted!r}"
            )
    for name in stock._parameters.keys() | stock._buffers.keys():
        value = getattr(layer, name, None)
        if (value is None) != (getattr(stock, name) is None) or type(value) not in _PLAIN:
            return f"has another kind of {name}"
    return None


def _difference(layer: nn.Module, stock: nn.Module, name: str) -> str | None:
    """The first way in which a module or any below it differs from the stock one."""
    if layer is stock:
        return None
    layer = unwrapped(layer)
    if fault := _own_difference(layer, stock):
        return f"{name or 'it'} {fault}"
    found, wanted = list(layer._modules), list(stock._modules)
    ordered = isinstance(stock, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if found != wanted if ordered else set(wanted) - set(found):
        return f"{name or 'it'} holds the layers {', '.join(found)}, not {', '.join(wanted)}"
    for key, child in stock._modules.items():
        own, path = layer._modules[key], f"{name}.{key}".lstrip(".")
        if (own is None) != (child is None):
            return f"{path} was added or removed"
        if own is not None and child is not None and (fault := _difference(own, child, path)):
            return fault
    return None


def replaced_predictor(model: VideoPredictor) -> nn.Module | None:
    """An MMVP's predictor, if it is of another class or shape than its config gives."""
    if not isinstance(model, MMVP):
        return None
    predictor, stock = unwrapped(model.predictor), stock_model(model.config).get_submodule("predictor")
    if own_class(predictor) is not type(stock) or tensor_differences(state_of(predictor), state_of(stock)):
        return model.predictor
    return None


def why_not_saved(model: nn.Module) -> str | None:
    """Why `load` could not bring this model back from a file of `save`, or None if it could."""
    model = unwrapped(model)
    config: Any = getattr(model, "config", None)
    if _has_hooks(model):
        return "it has hooks"
    if not any(isinstance(model, kind.model) and type(config) is kind.config for kind in KINDS.values()):
        return f"it is a {type(model).__name__}, and no model of fastvp with its own kind of config"
    assert isinstance(model, VideoPredictor)
    has_constants = any(layer._non_persistent_buffers_set for layer in model.modules())  # compared by value
    stock = stock_model(config, replaced_predictor(model), "cpu" if has_constants else "meta")
    return tensor_differences(state_of(model), state_of(stock)) or _difference(model, stock, "")
