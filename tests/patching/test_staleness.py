"""A patch never goes stale, and never guesses what a forward does on inputs that it has not seen."""

import copy
import gzip
import io
import itertools
import random
import time
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fastvp.patching import patch, unpatch
from tests.edits import assert_close_results, edits
from tests.patching import hosts
from tests.patching.compare import assert_same, patched_copy, step
from tests.patching.hosts import Block

SCALE = 0.2
SCALES = {"block": [0.2]}
OPTIONS = types.SimpleNamespace(scale=0.2)
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 0.2
TENSOR = torch.tensor(0.2, dtype=torch.float64)
CALLS = []
GENERATOR, COUNTER = random.Random(0), itertools.count()


def scale_of_the_day():
    return SCALE


def scaled_by(scale, **members):
    """A dense block whose residual scale is `scale(self)`."""
    return type("Scaled", (Block,), {"forward": lambda self, x: x + scale(self) * self.branch(x)} | members)()


def with_attribute(value, scale):
    block = scaled_by(scale)
    block.held = value
    return block


def closure(_):
    scale = 0.2

    def change(_):
        nonlocal scale
        scale = 0.7

    return scaled_by(lambda m: scale), change


def set_global(patcher):
    return lambda m: patcher.setitem(globals(), "SCALE", 0.7)


#: Each takes pytest's monkeypatch, and gives a block and a change to it.
STATE = {
    "global": lambda p: (scaled_by(lambda m: SCALE), set_global(p)),
    "global of a helper": lambda p: (scaled_by(lambda m: scale_of_the_day()), set_global(p)),
    "property": lambda p: (scaled_by(lambda m: m.k, k=property(lambda m: SCALE)), set_global(p)),
    "closure": closure,
    "global container": lambda p: (
        scaled_by(lambda m: SCALES["block"][0]),
        lambda m: p.setitem(SCALES, "block", [0.7]),
    ),
    "global object": lambda p: (
        scaled_by(lambda m: OPTIONS.scale),
        lambda m: p.setattr(OPTIONS, "scale", 0.7),
    ),
    "other module": lambda p: (
        scaled_by(lambda m: SETTINGS.scale),
        lambda m: p.setattr(SETTINGS, "scale", 1),
    ),
    "class attribute": lambda p: (
        scaled_by(lambda m: m.k, k=0.2),
        lambda m: setattr(type(m).__base__, "k", 0.7),
    ),
    "shadowed class attribute": lambda p: (scaled_by(lambda m: m.k, k=0.2), lambda m: setattr(m, "k", 0.7)),
    "new attribute": lambda p: (scaled_by(lambda m: getattr(m, "k", 0.2)), lambda m: setattr(m, "k", 0.7)),
    "new buffer": lambda p: (
        scaled_by(lambda m: getattr(m, "k", 0.2)),
        lambda m: m.register_buffer("k", torch.tensor(0.7)),
    ),
    "list": lambda p: (with_attribute([0.2], lambda m: m.held[-1]), lambda m: m.held.append(0.7)),
    "dict": lambda p: (with_attribute({}, lambda m: m.held.get("k", 0.2)), lambda m: m.held.update(k=0.7)),
    "object": lambda p: (
        with_attribute(types.SimpleNamespace(k=0.2), lambda m: m.held.k),
        lambda m: setattr(m.held, "k", 0.7),
    ),
    "method": lambda p: (Block(), lambda m: p.setattr(Block, "branch", lambda m, x: x)),
    "forward": lambda p: (Block(), lambda m: p.setattr(Block, "forward", lambda m, x: x)),
    "layer's class": lambda p: (Block(), lambda m: p.setattr(nn.LeakyReLU, "forward", lambda m, x: x)),
}


def own_result(module, x):
    original = copy.deepcopy(module)
    unpatch(original)
    return original(x)


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in STATE), *((name, True) for name in ("global", "closure", "new attribute"))],
)
def test_a_change_to_anything_that_forward_reads_takes_effect(name, compiled, monkeypatch):
    (block, change), x = STATE[name](monkeypatch), torch.randn(1, 4, 5, 5)
    patch(block, strict=True)
    assert step(block, x)[3] == ["dense_block"]
    torch.compiler.reset()
    call = torch.compile(block, fullgraph=True, backend="eager") if compiled else block
    before = call(x)
    change(block)
    assert not torch.allclose(own_result(block, x), before)
    torch.testing.assert_close(call(x), own_result(block, x))


def test_an_attribute_that_forward_cannot_read_may_change():
    block = patched_copy(Block())
    block.history = [object()]
    assert step(block, torch.randn(1, 4, 5, 5))[3] == ["dense_block"]


def plain(m, x):
    return Block.forward(m, x)


UNKNOWABLE = {
    "size": (lambda m, x: plain(m, x) if x.shape[-1] < 99 else x, "size or type"),
    "length": (lambda m, x: plain(m, x) if len(x) < 99 else x, "size or type"),
    "dtype": (lambda m, x: x if x.dtype == torch.float16 else plain(m, x), "size or type"),
    "device": (lambda m, x: x if x.is_cuda else plain(m, x), "is_cuda"),
    "values": (lambda m, x: x if x.sum() > 1e9 else plain(m, x), "gt|values|sum"),
    "far clamp": (lambda m, x: plain(m, x).clamp(-1e9, 1e9), "clamp"),
    "nan_to_num": (lambda m, x: plain(m, x).nan_to_num(), "nan_to_num"),
    "crop": (lambda m, x: plain(m, x)[..., :99], "getitem"),
    "grad mode": (lambda m, x: plain(m, x) if torch.is_grad_enabled() else x, "is_grad_enabled"),
    "clock": (lambda m, x: plain(m, x) if time.time() else x, "time"),
    "global tensor": (lambda m, x: x + TENSOR * m.branch(x), "outside the module"),
    "integer buffer": (lambda m, x: plain(m, x) + m.steps, "steps"),
    "own generator": (lambda m, x: plain(m, x) if GENERATOR.random() else x, "can't be watched"),
    "iterator": (lambda m, x: plain(m, x) if next(COUNTER) < 99 else x, "can't be watched"),
    "globals()": (lambda m, x: x + globals()["SCALE"] * m.branch(x), "globals"),
    "global counter": (lambda m, x: CALLS.append(1) or plain(m, x), "writes to a global"),
}


@pytest.mark.parametrize("name", UNKNOWABLE)
def test_a_forward_that_could_differ_on_another_call_is_skipped(name):
    forward, reason = UNKNOWABLE[name]
    block = type("Odd", (Block,), {"forward": forward})()
    block.register_buffer("steps", torch.zeros((), dtype=torch.int64))
    with pytest.raises(ValueError, match=reason):
        patch(block, strict=True)


class Masked(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 5, padding=2, groups=4)
        self.register_buffer("mask", torch.ones(5, 5, dtype=torch.bool))

    def forward(self, x):
        y = self._conv_forward(x, self.weight * self.mask, self.bias)
        return F.relu(y) if x.shape[-1] > 8 else y


def test_a_convolution_keeps_its_own_forward_and_still_runs_on_the_op():
    model = Masked()
    patched, state = patched_copy(model), model.state_dict() | {"mask": torch.rand(5, 5) > 0.5}
    model.load_state_dict(state), patched.load_state_dict(state)
    for width in 6, 12:
        assert assert_same(model, patched, torch.randn(2, 4, 6, width)) == ["dwconv2d"]


class Coarse(hosts.Authors):
    def logits(self, features, clips):
        return hosts.cosines(features, clips) * (2 if features.shape[-2] > 4 else 1)


class Cropped(hosts.Authors):
    def logits(self, features, clips):
        return hosts.cosines(features, clips) if clips < 5 else hosts.cosines(features[:, :1], clips)


@pytest.mark.parametrize(("kind", "grid", "clips"), [(Coarse, 6, 2), (Cropped, 4, 5)])
def test_a_model_that_branches_on_a_large_input_runs_its_own_forward_there(kind, grid, clips):
    model = kind(mat_size=[[grid, grid], [grid // 2, grid // 2]]).double()
    patched, x = patched_copy(model), model.clip().double()[:1].repeat(clips, 1, 1, 1, 1)
    with pytest.warns(UserWarning, match="another path"):
        assert "compose" not in assert_same(model, patched, x + torch.rand_like(x))


def test_a_model_whose_settings_change_at_every_step_is_not_checked_at_every_step():
    class Scheduled(hosts.SimVP):
        def forward(self, x):
            return super().forward(x) if self.step < 99 else x

    model, served = Scheduled().eval(), []
    x, model.step = model.clip(), -1
    patch(model, strict=True)
    for count in range(5):
        model.step = count
        model(x)
        served.append(model._fastvp_replacement.holds(model))
    assert served == [True, True, True, False, False]
    model.step = 99
    assert model(x) is x


def test_the_check_of_a_new_size_is_hidden_from_a_checkpoint():
    class Batched(hosts.SimVP):
        def forward(self, x):
            return super().forward(x * 1 if x.shape[1] > 2 else x)  # a path that `patch` has not tried

    model = Batched()
    call = lambda m, x: checkpoint(m, x, use_reentrant=False)  # noqa: E731
    assert assert_same(model, patched_copy(model), model.clip(), call) == ["group_norm_silu"] * 4


HOSTS = {
    "layers": (hosts.layers, lambda m: torch.randn(2, 4, 6, 5), 60),
    "authors": (hosts.Authors, lambda m: m.clip(), 8),
    "simvp": (hosts.SimVP, lambda m: m.clip(), 20),
}


@pytest.mark.parametrize("name", HOSTS)
def test_any_edit_of_any_submodule_after_patching_takes_effect(name):
    make, make_input, count = HOSTS[name]
    model = make().eval()
    patched, x, compared = patched_copy(model), make_input(model), 0
    for label, edit in random.Random(0).sample(list(edits(model)), count):
        theirs, ours = copy.deepcopy(model), copy.deepcopy(patched)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                edit(theirs)
                expected = theirs(x)
            except Exception:
                continue  # the edit broke the host itself
            edit(ours)
            try:
                assert_close_results(ours(x), expected)
            except AssertionError as error:
                raise AssertionError(label) from error
        compared += 1
    assert compared > count // 3


@pytest.mark.parametrize(
    ("name", "op"), [("layers", "dense_block"), ("authors", "compose"), ("openstl", "compose")]
)
def test_models_pickled_by_the_first_release_open_and_stay_patched(name, op):
    stored = gzip.decompress((Path(__file__).parent / "released" / "patched.pt.gz").read_bytes())
    patched = torch.load(io.BytesIO(stored), weights_only=False)[name]
    model = {"layers": hosts.layers, "authors": hosts.Authors, "openstl": hosts.OpenStl}[name]().eval()
    model.load_state_dict(patched.state_dict())
    assert op in assert_same(model, patched, torch.randn(2, 4, 6, 5) if name == "layers" else model.clip())
