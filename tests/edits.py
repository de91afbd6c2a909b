"""Everything that a user might do to one submodule of a model."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import tree_leaves

OTHER_TEXT = {"zeros": "circular", "none": "tanh"}


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return 2 * self.inner(*args, **kwargs)


def _other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1]
    if isinstance(value, float):
        return [2 * value + 0.1, -0.5 * value, None]
    if isinstance(value, str):
        return [OTHER_TEXT.get(value, "same")]
    if isinstance(value, tuple) and value and all(isinstance(item, int) for item in value):
        return [tuple(item + 1 for item in value), value[0], "same"]
    return []


def _dilate(conv):
    conv.dilation = tuple(2 * step for step in conv.dilation)
    conv.padding = tuple(2 * size for size in conv.padding)


def _enlarge(conv):
    axes = conv.weight.dim() - 2
    conv.weight = nn.Parameter(nn.functional.pad(conv.weight.detach(), (1, 1) * axes, value=0.05))
    conv.padding = tuple(size + 1 for size in conv.padding)


def _split_in_groups(conv):
    conv.groups, conv.weight = 2, nn.Parameter(conv.weight.detach().chunk(2, 1)[0].clone())


def _add_bias(conv):
    conv.bias = nn.Parameter(torch.linspace(-1, 1, conv.out_channels).to(conv.weight))


def _drop_statistics(norm):
    norm.running_mean = norm.running_var = None


def _prune_and_update(module):
    prune.l1_unstructured(module, "weight", 0.5)
    module.weight_orig.data.mul_(2)


def _override_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def _subclass(module):
    base = type(module)
    module.__class__ = type("Sub", (base,), {"forward": lambda *a, **k: 2 * base.forward(*a, **k)})


def _wrap(module, name):
    setattr(module, name, Doubled(getattr(module, name)))


def _edits_of(module):
    for name, value in vars(module).items():
        for other in _other_values(value):
            yield f"{name} = {other!r}", lambda m, name=name, other=other: setattr(m, name, other)
    for name, _ in module.named_parameters(recurse=False):
        yield f"no {name}", lambda m, name=name: setattr(m, name, None)
        yield (
            f"parametrized {name}",
            lambda m, n=name: parametrize.register_parametrization(m, n, nn.Sigmoid()),
        )
    for name, _ in module.named_children():
        yield f"wrapped {name}", partial(_wrap, name=name)
        yield f"{name} = Identity", lambda m, name=name: setattr(m, name, nn.Identity())
    yield "hook", lambda m: m.register_forward_hook(lambda _, args, y: 2 * y)
    yield "pre-hook", lambda m: m.register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:]))
    changes = [_override_forward, _subclass]
    if isinstance(getattr(module, "weight", None), nn.Parameter):
        changes.append(_prune_and_update)
    if isinstance(module, nn.modules.conv._ConvNd):
        changes += [_dilate, _enlarge, _split_in_groups, _add_bias]
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        changes.append(_drop_statistics)
    if isinstance(module, nn.Sequential | nn.ModuleList) and len(module):
        yield "appended", lambda m: m.append(nn.Tanh())
        yield "shortened", lambda m: m.pop(-1)
    yield from ((change.__name__.strip("_"), change) for change in changes)


def edits(model):
    """Pairs of a label and a function that makes one change to `model`, or to a copy of it."""
    for path, module in model.named_modules():
        for label, change in _edits_of(module):
            yield (
                f"{path or 'root'}: {label}",
                lambda m, path=path, change=change: change(m.get_submodule(path)),
            )


def assert_close_results(got, expected, tolerance=1e-3):
    """Compare the tensors of two results, each on its own scale."""
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        scale = float(theirs.detach().nan_to_num().abs().max()) if theirs.numel() else 0.0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
