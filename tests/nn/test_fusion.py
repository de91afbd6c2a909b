"""A fused module computes what its layers say, whatever is done to them."""

import copy
import os
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastvp
from fastvp.models.presets import list_models
from fastvp.nn.fusion import fusable, fusable_conv
from fastvp.ops import record
from tests.edits import assert_close_results, edits

CLIP = (2, 8, 2, 5, 4)
SMALL_MMVP = dict(width=4, motion_width=2, encoder_blocks=1, decoder_blocks=0, enhancer_blocks=0)
SMALL_SIAM = dict(width=8, translator_width=16, blocks=2, in_frames=2, out_frames=2)
#: How to make each module, the shape of its input, and its other arguments.
MODULES = {
    "DenseBlock": (lambda: fastvp.nn.DenseBlock(4), (2, 4, 5, 6)),
    "RRDB": (lambda: fastvp.nn.RRDB(4, depth=2), (2, 4, 5, 6)),
    "DepthwiseConv2d": (lambda: fastvp.nn.DepthwiseConv2d(4, 3), (2, 4, 5, 6)),
    "InceptionDWConv3d": (lambda: fastvp.nn.InceptionDWConv3d(8), CLIP),
    "SpatialMixer": (lambda: fastvp.nn.SpatialMixer(8, 2), CLIP),
    "SpatiotemporalMixer": (lambda: fastvp.nn.SpatiotemporalMixer(8, 2), CLIP),
    "TemporalMixer": (lambda: fastvp.nn.TemporalMixer(8, 2, 2), CLIP),
    "DaMiBlock": (lambda: fastvp.nn.DaMiBlock(8, 2, parallel=True), CLIP),
    "MatrixPredictor": (lambda: fastvp.nn.MatrixPredictor(4), (1, 3, 2, 64), (8, 8)),
    "MatrixPredictor, direct": (lambda: fastvp.nn.MatrixPredictor(4, "direct", 3, 2), (1, 2, 2, 64), (8, 8)),
    "MatrixPredictor, wide": (lambda: fastvp.nn.MatrixPredictor(40, "direct", 2, 1), (1, 1, 2, 64), (8, 8)),
    "mmvp-ucf-mini": (lambda: fastvp.create_model("mmvp-ucf-mini", **SMALL_MMVP), (2, 4, 3, 64, 64)),
    "mmvp-local": (lambda: fastvp.create_model("mmvp-local", width=4, levels=2), (1, 4, 3, 16, 16)),
    "siam-taxibj": (lambda: fastvp.create_model("siam-taxibj", **SMALL_SIAM), (2, 2, 2, 8, 8)),
}
#: Edits tried on each. Set FASTVP_TEST_EDITS to a large number to try them all.
SAMPLED = int(os.environ.get("FASTVP_TEST_EDITS", 40))


def layer_by_layer(model, *inputs):
    """The result with every layer called, as it must be for a hook on each to see it."""
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    with fastvp.backend("reference"):
        return model(*inputs)


def build(name):
    make, shape, *rest = MODULES[name]
    model = make()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.5, 2)
            nn.init.uniform_(module.weight, 0.5, 2), nn.init.normal_(module.bias)
    return model, (torch.rand(shape), *rest)


def test_every_public_module_with_layers_and_every_kind_of_model_is_covered():
    assert set(fastvp.nn.__all__) - set(MODULES) == {"Compose", "MotionMatrices"}
    kinds = {type(fastvp.models.presets.PRESETS[name].config) for name in list_models()}
    assert kinds == {type(MODULES[name][0]().config) for name in list_models() if name in MODULES}


@pytest.mark.parametrize("name", MODULES)
def test_any_edit_of_any_submodule_takes_effect(name):
    model, inputs = build(name)
    generator, compared, wrong = random.Random(0), 0, []
    every = list(edits(model))
    for label, edit in generator.sample(every, min(SAMPLED, len(every))):
        training = generator.random() < 0.5
        fused, plain = (copy.deepcopy(model).train(training) for _ in range(2))
        try:
            with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(training):
                edit(fused), edit(plain)
                expected = layer_by_layer(plain, *inputs)
        except Exception:
            continue  # the edit broke the layers themselves
        compared += 1
        try:
            with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(training):
                assert_close_results(
                    (fused(*inputs), list(fused.buffers())), (expected, list(plain.buffers()))
                )
        except Exception as error:
            wrong.append(f"{label}, training={training}: {type(error).__name__}: {str(error)[:80]!r}")
    assert not wrong, "\n".join(wrong)
    assert compared >= min(SAMPLED, len(every)) // 3


@pytest.mark.parametrize("name", MODULES)
def test_a_global_hook_sees_every_layer_of_pytorch(name):
    model, inputs = build(name)
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        model(*inputs)
    layers = (nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm, nn.GroupNorm)
    assert {module for module in model.modules() if isinstance(module, layers)} <= seen


def test_an_inner_scale_takes_effect():
    model, x = fastvp.nn.RRDB(4), torch.randn(1, 4, 6, 6)
    expected = x
    for block in model.blocks:
        block.scale = 1.0
        expected = block(expected)
    torch.testing.assert_close(model(x), x + 0.2 * expected)


def test_a_hook_sees_a_convolution_before_its_activation():
    block, x, seen = fastvp.nn.DenseBlock(4), torch.randn(1, 4, 6, 6), []
    block.convs[0].register_forward_hook(lambda module, args, y: seen.append(y))
    block(x)
    torch.testing.assert_close(seen[0], block.convs[0](x))


class Marked(torch.Tensor):
    pass


def test_the_rule(monkeypatch):
    def conv(**settings):
        return nn.Conv2d(2, 2, **dict(kernel_size=3, padding=1) | settings)

    assert fusable_conv(conv(), (3, 3)) and fusable_conv(conv(padding="same", bias=False), (3, 3))
    pruned, parametrized, subclassed = conv(), conv(), conv()
    prune.l1_unstructured(pruned, "weight", 0.5)
    parametrize.register_parametrization(parametrized, "weight", nn.Tanh())
    subclassed.weight = nn.Parameter(subclassed.weight.detach().as_subclass(Marked))
    others = [
        conv(padding_mode="circular"),
        conv(dilation=2),
        conv(groups=2),
        conv(stride=2),
        conv(padding=0),
    ]
    for other in pruned, parametrized, subclassed, None, nn.Conv3d(2, 2, 3, padding=1), *others:
        assert not fusable_conv(other, (3, 3))
    with fastvp.backend("reference"):
        assert not fusable(conv(), nn.Conv2d)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: x)
    assert not fusable(conv(), nn.Conv2d)


def test_a_compiled_module_notices_an_edit():
    model, x = fastvp.nn.RRDB(4, depth=2), torch.randn(1, 4, 6, 6)
    with record() as calls:
        model(x)
    assert [op for op, _ in calls] == ["dense_block"]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    before = compiled(x)
    model.blocks[1].convs[0].padding_mode = "circular"
    assert not torch.equal(compiled(x), before)
    torch.testing.assert_close(compiled(x), layer_by_layer(copy.deepcopy(model), x))


@pytest.mark.parametrize("settings", [{}, dict(recompute=True), dict(form="direct")])
@pytest.mark.parametrize("shared", [False, True])
def test_the_predictor_advances_its_statistics_as_its_layers_do(settings, shared):
    model, logits = fastvp.nn.MatrixPredictor(4, **settings), torch.randn(2, 3, 8, 64)
    model.down1.norm.momentum = 0.7
    if shared:
        model.pre2.norm = model.pre1.norm
    plain = copy.deepcopy(model)
    with record() as calls:
        model(logits, (8, 8))
    layer_by_layer(plain, logits, (8, 8))
    assert "norm_conv" in dict(calls)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
