"""Dense blocks and depthwise convolutions, and their look-alikes."""

import contextlib
import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastvp
from fastvp.patching import patch, pointwise, probe
from tests.patching import hosts
from tests.patching.compare import assert_same, patched_copy
from tests.patching.hosts import Block, Rrdb


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.res_scale = 0.1

    def forward(self, x):
        return x + self.res_scale * self.branch(x)


class Renamed(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


SERVED = {
    "block": Block,
    "block with its own slope": lambda: Block(slope=0.1, bias=False),
    "block with its own scale": Scaled,
    "RDB1": Rrdb,
    "rdb1, five deep": lambda: Rrdb("rdb", depth=5),
    "ConvSC": lambda: hosts.ConvSC(4, 8, 2),
    "ConvSC, upsampling": lambda: hosts.ConvSC(4, 8, 1, 2),
    "7x7": lambda: nn.Conv2d(4, 4, 7, padding=3, groups=4),
    "dilated": lambda: nn.Conv2d(4, 4, 3, padding="same", dilation=3, groups=4, bias=False),
    "band": lambda: nn.Conv2d(4, 4, (1, 5), padding=(0, 4), dilation=(1, 2), groups=4),
    "subclass": lambda: Renamed(4, 4, 3, padding=1, groups=4),
    "strided": lambda: nn.Conv2d(4, 4, 5, 2, 2, groups=4),
    "strided, unpadded": lambda: nn.Conv2d(4, 4, (5, 3), 2, groups=4),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, 2, 1, (1, 0), groups=4),
    "3D, strided": lambda: nn.Conv3d(4, 4, 3, (1, 2, 2), 1, groups=4),
    "3D, transposed": lambda: nn.ConvTranspose3d(4, 4, 5, 2, 2, groups=4),
    "3D": lambda: nn.Conv3d(4, 4, (3, 1, 5), padding="same", groups=4),
    "3D, dilated": lambda: nn.Conv3d(4, 4, (1, 3, 3), padding="same", dilation=2, groups=4),
}


@pytest.mark.parametrize("name", SERVED)
def test_values_gradients_and_layout_stay(name, device):
    model = SERVED[name]().to(device)
    patched, clip = patched_copy(model), name.startswith("3D")
    x = torch.randn(2, 4, *[3] * clip, 6, 7, device=device)
    assert len(assert_same(model, patched, x)) == 1
    last = torch.channels_last_3d if clip else torch.channels_last
    for y in x, x.contiguous(memory_format=last), x.mT, x.contiguous(memory_format=last)[..., ::2]:
        assert patched(y).stride() == model(y).stride()
    wide = x.contiguous(memory_format=last).double()
    assert copy.deepcopy(patched).double()(wide).stride() == copy.deepcopy(model).double()(wide).stride()
    assert patched.to(memory_format=last)(x).stride() == model.to(memory_format=last)(x).stride()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(out_channels=8), "more than one filter"),
        (dict(kernel_size=4, padding="same"), "even"),
        (dict(padding_mode="reflect"), "padding mode"),
        (dict(padding=0), "keep the size"),
        (dict(dilation=(1, 1, 2), padding="same"), "between axes"),
        (dict(dilation=2, padding=2), "in time"),
    ],
)
def test_convolutions_that_the_stencil_does_not_serve(settings, reason):
    conv = nn.Conv3d(**dict(in_channels=4, out_channels=4, kernel_size=3, padding=1, groups=4) | settings)
    report = patch(conv)
    assert not report.replaced and reason in report.skipped[0].reason and type(conv) is nn.Conv3d


def _keeps(block, x):
    block.last = block.branch(x)
    return x + 0.2 * block.last


FORWARDS = {
    "scale": lambda m, x: x + 0.2001 * m.branch(x),
    "no residual": lambda m, x: 0.2 * m.branch(x),
    "slope": lambda m, x: x + 0.2 * F.leaky_relu(m.branch(x), 0.999),
    "dropout": lambda m, x: x + 0.2 * F.dropout(m.branch(x), 0.1, m.training),
    "rare drop": lambda m, x: x + 0.2 * m.branch(x) * (not m.training or torch.rand(()) > 1e-9),
    "rare drop by random": lambda m, x: x + 0.2 * m.branch(x) * (random.random() > 1e-9),
    "rare drop by numpy": lambda m, x: x + 0.2 * m.branch(x) * (np.random.rand() > 1e-9),
    "eval only": lambda m, x: x + (0.2 if m.training else 0.1) * m.branch(x),
    "detach": lambda m, x: x + 0.2 * m.branch(x.detach()),
    "clamp": lambda m, x: (x + 0.2 * m.branch(x)).clamp(-100, 100),
    "in place": lambda m, x: x.add_(0.2 * m.branch(x.clone())),
    "keeps a feature": _keeps,
    "tuple": lambda m, x: (x + 0.2 * m.branch(x),),
    "second argument": lambda m, x, style: x + style * m.branch(x),
}


def look_alike(name):
    return type("LookAlike", (Block,), {"forward": FORWARDS[name]})


@pytest.mark.parametrize("name", FORWARDS)
def test_a_look_alike_is_left_alone_even_with_zero_weights(name):
    kind = look_alike(name)
    model = nn.ModuleList([Block(), Rrdb(block=kind)])
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    report = patch(model)
    assert [entry.name for entry in report.replaced] == ["0"]
    assert len(report.skipped) == 4 and type(model[1].RDB1) is kind


def test_a_convolution_that_standardises_its_weight_still_does():
    class Centred(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean((2, 3), keepdim=True), bias)

    model = Centred(8, 8, 3, padding=1, groups=8)
    assert assert_same(model, patched_copy(model), torch.randn(2, 8, 5, 5)) == ["dwconv2d"]


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "meta": lambda: torch.device("meta"),
    "reference": lambda: fastvp.backend("reference"),
    "fused": lambda: fastvp.backend("fused"),
    "none": contextlib.nullcontext,
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_verdict_does_not_depend_on_the_context(context):
    with CONTEXTS[context]():
        model = nn.ModuleList([Block(), look_alike("detach")(), look_alike("scale")()])
        report = patch(model.half().requires_grad_(False))
    assert [entry.name for entry in report.replaced] == ["0"]
    assert ["gradients" in entry.reason for entry in report.skipped] == [True, False]


def test_the_check_leaves_no_trace():
    model = nn.ModuleList([hosts.Authors(), *(look_alike(name)() for name in FORWARDS)])
    calls = []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    state, config = copy.deepcopy((model.state_dict(), model[0].config))
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    assert "hook" in patch(model).replaced[0].reason
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    np.testing.assert_equal(np.random.get_state()[1:3], before[2])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not calls and model[0].config == config and all(p.grad is None for p in model.parameters())
    assert all(m.training and not hasattr(m, "last") for m in model.modules())


def test_only_identical_blocks_share_a_check(monkeypatch):
    checked, check = [], probe.check
    monkeypatch.setattr(probe, "check", lambda *args: (checked.append(args[0].scale), check(*args))[1])
    kind = type("Fresh", (Scaled,), {})
    model = nn.ModuleList([kind(), kind(), kind()])
    model[2].res_scale = 0.5
    assert len(patch(model).replaced) == 3 and checked == [0.1, 0.5]


@pytest.mark.parametrize("name", ["block", "7x7"])
def test_inputs_that_the_op_refuses_go_to_the_original(name):
    model = SERVED[name]()
    patched, x = patched_copy(model), torch.randn(2, 4, 5, 5)
    assert patched(x[:0]).shape == (0, 4, 5, 5)
    if name == "7x7":
        assert not assert_same(model, patched, x[0])
        assert assert_same(model, patched, x, lambda m, x: m(input=x)) == ["dwconv2d"]
    for bad in x[:, :3], x.double(), x[None]:
        with pytest.raises(RuntimeError) as theirs:
            model(bad)
        with pytest.raises(RuntimeError) as ours:
            patched(bad)
        assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize("outputs", [2, 256])
def test_pointwise_convolutions_keep_values_and_layout(kind, outputs, monkeypatch, request):
    monkeypatch.setattr(pointwise, "SMALLEST", 0)
    monkeypatch.setattr(pointwise, "_mkl_is_slow", lambda: True)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    model = kind(256, outputs, 1, bias=kind is nn.Conv2d)
    patched, x = patched_copy(model), torch.randn(2, 256, *[3] * (model.weight.dim() - 2))
    assert "Convolution" not in patched(x).grad_fn.name()
    for y in x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.mT:
        assert assert_same(model, patched, y) == ["mlp"] * (outputs > 2)
        assert patched(y).stride() == model(y).stride()


def test_a_convolution_that_pads_as_tensorflow_does():
    class Same(nn.Conv2d):
        def forward(self, x):
            extra = [self.kernel_size[0] - 2 + size % 2 for size in x.shape[:1:-1]]
            padded = F.pad(x, [n for total in extra for n in (total // 2, total - total // 2)])
            return F.conv2d(padded, self.weight, self.bias, self.stride, (0, 0), groups=self.groups)

    for kernel in 3, 5:
        model = Same(4, 4, kernel, 2, groups=4)
        assert assert_same(model, patched_copy(model), torch.randn(2, 4, 8, 7)) == ["dwconv2d"]


@pytest.mark.parametrize("name", ["subclass", "strided, unpadded", "transposed", "3D, transposed", "ConvSC"])
def test_compiled_layers_give_the_same_on_our_ops(name):
    model, graphs = SERVED[name](), []
    x = torch.randn(2, 4, *[3] * name.startswith("3D"), 6, 7)
    torch.compiler.reset()
    compiled = torch.compile(
        patched_copy(model),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph.code) or graph.forward,
    )
    with fastvp.backend("fused"):
        assert_same(model, compiled, x)
    assert "fastvp" in graphs[0]


def test_our_own_modules_are_left_as_they_are():
    model = nn.Sequential(fastvp.nn.RRDB(4), Block())
    assert [entry.name for entry in patch(model, strict=True).replaced] == ["1"]


def test_timm():
    timm = pytest.importorskip("timm")
    model = timm.create_model("tf_efficientnet_b0").eval()
    assert assert_same(model, patched_copy(model), torch.randn(1, 3, 32, 32)) == ["dwconv2d"] * 16
    for name in "convnext_atto", "inception_next_atto":
        model = timm.create_model(name, depths=(1, 1, 1, 1), dims=(16, 16, 16, 16), ls_init_value=1.0).eval()
        assert set(assert_same(model, patched_copy(model), torch.randn(1, 3, 32, 32))) == {"dwconv2d"}
