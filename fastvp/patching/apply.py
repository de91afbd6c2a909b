"""`patch` and `unpatch`."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from fastvp.patching import swap
from fastvp.patching.dense import DenseBlock, Rrdb
from fastvp.patching.depthwise import Depthwise
from fastvp.patching.errors import UnsupportedError
from fastvp.patching.hosts import AuthorsModel, OpenStlModel
from fastvp.patching.pointwise import Pointwise
from fastvp.patching.predictor import Predictor
from fastvp.patching.replacement import Replacement
from fastvp.patching.report import Entry, PatchReport
from fastvp.patching.simvp import ConvNormSilu, SimVP

KINDS = (AuthorsModel, OpenStlModel, Predictor, Rrdb, DenseBlock, SimVP, ConvNormSilu, Depthwise, Pointwise)
HOOKED = "its own forward runs while a layer inside it has a hook"


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _foreign_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The named modules, less fastvp's own and their children, which are on the ops already."""
    ours: set[nn.Module] = set()
    for name, module in model.named_modules():
        if type(module).__module__.startswith("fastvp."):
            ours.update([module], module.children())
        elif module not in ours:
            yield name, module


def _replacement(kind: type[Replacement], module: nn.Module) -> Replacement:
    if "forward" in vars(module):
        raise UnsupportedError("something else has replaced its forward")
    if is_parametrized(module):
        raise UnsupportedError("it has a parametrization")
    if any(map(is_lazy, module.parameters())):
        raise UnsupportedError("its lazy parameters are not initialised: call the model once, then patch it")
    return kind.of(module)


def patch(model: nn.Module, *, strict: bool = False) -> PatchReport:
    """Run the parts of `model` that fastvp recognises on its ops, in place.

    These are MMVP models, dense blocks, SimVP's blocks, and depthwise and 1x1 convolutions. Calls, results,
    parameters and `state_dict` stay as they were. A call that can't be shown equal runs the module's own forward.

    Args:
        model: Any module. If it is patched already, it is checked afresh.
        strict: Raise ValueError and change nothing if a module that was recognised can't be replaced, or if
            none was recognised.

    Returns:
        What was replaced, and what was skipped and why. Print it for a summary.

    Example:
        >>> report = fastvp.patch(nn.Conv2d(8, 8, 7, padding=3, groups=8))
        >>> report.replaced[0].kind
        'depthwise convolution'
    """
    _check_model(model)
    chosen, replaced, skipped = [], [], []
    for name, module in _foreign_modules(model):
        kind = next((kind for kind in KINDS if kind.recognises(module)), None)
        if kind is None:
            continue
        try:
            replacement = _replacement(kind, module)
        except UnsupportedError as error:
            skipped.append(Entry(name, kind.kind, str(error)))
        else:
            chosen.append((module, replacement))
            replaced.append(Entry(name, kind.kind, HOOKED if replacement.is_blocked(module) else ""))
    if strict and (skipped or not replaced):
        raise ValueError(
            f"strict patching failed, and nothing was changed.\n{PatchReport((), tuple(skipped))}"
        )
    unpatch(model)
    for module, replacement in chosen:
        swap.install(module, replacement)
    return PatchReport(tuple(replaced), tuple(skipped))


def unpatch(model: nn.Module) -> None:
    """Give every patched module its own class and forward back.

    Args:
        model: Any module, patched or not.
    """
    _check_model(model)
    for module in model.modules():
        swap.remove(module)
