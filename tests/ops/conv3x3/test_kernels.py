"""What the contract's small samples don't reach: the models' widths, every candidate, and tiles' seams."""

import pytest
import torch
from torch.nn import functional as F

import fastvp
from fastvp.interfaces.conv3x3 import Activation, Gate, Geometry, Moments, Operand, Residual
from fastvp.ops.conv3x3.backends import CONV
from fastvp.ops.conv3x3.norm_conv import conv_batch_norm
from fastvp.ops.conv3x3.samples import DENSE_BLOCK, NORM_CONV
from fastvp.ops.core import first_use, proof
from fastvp.ops.core.registration import diverted
from tests.contract.harness import Target, assert_accurate, check, expected, mapped, run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = [("triton", DEVICE), ("native", "cpu"), ("torch", DEVICE)]


def check_candidate(sample, settings, candidate):
    target = Target(sample, "triton", DEVICE)
    arguments = sample.arguments(**settings)
    with diverted(lambda call: call.body(*call.args, call.candidates[candidate])):
        results = run(target, arguments)
    assert_accurate(results, *expected(target, arguments))


@pytest.mark.parametrize(
    ("settings", "candidate"),
    [
        (dict(width=32, growth=16, depth=4, batch=1, size=(2, 3)), 0),
        (dict(width=16, growth=8, depth=4, batch=2, size=(2, 17)), 0),
        (dict(width=16, growth=88, batch=1, size=(1, 3)), 0),
        (dict(width=8, growth=8, batch=2, size=(9, 33)), 1),
        (dict(width=16, growth=8, depth=3, blocks=2, size=(3, 5)), -1),
    ],
    ids=["mmvp", "enhancer", "two-windows", "seams", "cells"],
)
def test_dense_blocks_at_the_models_widths(settings, candidate, no_tf32):
    check_candidate(DENSE_BLOCK, settings, candidate)


@pytest.mark.parametrize("candidate", [0, -1])
@pytest.mark.parametrize(
    "settings",
    [
        dict(shape=(1, 1, 3, 8, 10, 23), outputs=8),
        dict(shape=(1, 1, 3, 8, 10, 23), outputs=16, stride=2),
        dict(shape=(1, 1, 3, 16, 6, 12), outputs=8, size=(11, 23), residual=(1, 1, 3, 8, 11, 23)),
        dict(shape=(2, 3, 2, 8, 3, 4), outputs=8, taps=(3, 3, 3), time_padding=1),
    ],
    ids=["plain", "stride", "upsample", "time"],
)
def test_predictor_layers_across_seams(settings, candidate, no_tf32):
    check_candidate(NORM_CONV, settings, candidate)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_channels_last_weights_get_channels_last_gradients(backend, device, no_tf32):
    def layout(x):
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x.clone()

    target, arguments = Target(DENSE_BLOCK, backend, device), DENSE_BLOCK.arguments()
    results = run(target, arguments, layout=layout)
    assert_accurate(results, *expected(target, arguments))
    assert results["gradient of weights[1]"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_saved_buffers_may_come_back_with_other_strides(backend, device, no_tf32):
    def reverse(x):
        axes = tuple(reversed(range(x.dim())))
        return x.permute(axes).contiguous().permute(axes)

    with torch.autograd.graph.saved_tensors_hooks(reverse, lambda x: x):
        check(Target(DENSE_BLOCK, backend, device), DENSE_BLOCK.arguments(width=4, growth=2))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_a_chain_is_batch_normalisation(backend, device, affine, no_tf32):
    shapes = (1, 2, 2, 3, 4, 5), (4, 3, 3, 3), (2, 4, 3, 3), (1, 2, 2, 4, 4, 5), *[(4,)] * 2 * affine
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    x, first, second, residual = tensors[:4]
    gamma, beta = tensors[4:] or (None, None)
    with fastvp.backend(backend):
        y, _, norm = conv_batch_norm(x, first, residual=residual, gamma=gamma, beta=beta, eps=0.5)
        got = fastvp.ops.norm_conv(y, second, norm=norm, slope=0.1)[0].flatten(0, 2)
    hidden = F.conv2d(x.flatten(0, 2), first, padding=1) + residual.flatten(0, 2)
    hidden = F.batch_norm(hidden, None, None, gamma, beta, training=True, eps=0.5)
    wanted = F.conv2d(F.leaky_relu(hidden, 0.1), second, padding=1)
    seed = torch.randn_like(wanted)
    results = [(z, *torch.autograd.grad(z, tensors, seed)) for z in (got, wanted)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "index"), [("triton", 0), ("triton", -1), ("cpp", 0), ("torch", 0)])
def test_every_path_gives_each_epilogue_one_meaning(name, index, no_tf32):
    path, device = CONV.by_name[name].paths(86)[index], "cpu" if name == "cpp" else DEVICE
    x, other, shortcut = (path.conform(torch.randn(2, 3, 4, 5, device=device)) for _ in range(3))
    weight, bias, norm = (torch.randn(shape, device=device) for shape in [(3, 3, 1, 3, 3), (3,), (3, 3)])
    y, (mean, scale, shift) = F.conv2d(x, weight[:, :, 0], padding=1), norm[..., None, None]
    biased, gated = y + bias[:, None, None], torch.where((other - mean) * scale + shift > 0, y, 0.3 * y)
    for epilogue, wanted, summed in [
        (Activation(bias, 0.3), F.leaky_relu(biased, 0.3), None),
        (Residual(bias, other, 0.3, 0.7, shortcut), 0.3 * biased + 0.7 * other + shortcut, None),
        (Residual(None, other, 0.3, 0.7), 0.3 * y + 0.7 * other, None),
        (Moments(bias, other), biased + other, [biased + other, (biased + other) ** 2]),
        (Gate(other, None, 0.3), torch.where(other > 0, y, 0.3 * y), None),
        (Gate(other, norm, 0.3), gated * scale, [gated, gated * (other - mean)]),
    ]:
        out = path.empty(x.shape, x)
        sums = path.conv(Operand(x), weight, out, Geometry(4, 5), epilogue)
        torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-4)
        assert (sums is None) == (summed is None)
        if summed is not None:
            totals = torch.stack(summed).double().sum((1, 3, 4))
            torch.testing.assert_close(sums.sum(0), totals, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("sample", "settings"),
    [
        (NORM_CONV, dict(shape=(2, 2, 2, 8, 3, 3), outputs=8, taps=(3, 3, 3), time_padding=1)),
        (NORM_CONV, dict(shape=(4, 1, 1, 8, 3, 1), outputs=8, stride=2)),
        (DENSE_BLOCK, dict(width=32, growth=32, size=(9, 1))),
    ],
    ids=["two-frames", "one-column", "dense"],
)
def test_small_bfloat16_weight_gradients_on_the_cpu(sample, settings, backend):
    arguments = mapped(sample.arguments(**settings), lambda _, x: x.bfloat16())
    target = Target(sample, backend, "cpu")
    results, (_, exact) = run(target, arguments), expected(target, arguments)
    for label in (label for label in exact if "weight" in label):
        assert (results[label] - exact[label]).norm() < 0.05 * exact[label].norm(), label


@pytest.mark.parametrize(
    "fault", [None, "one layer reads the wrong rows", "a weight gradient takes a stale tile"]
)
def test_first_use_catches_the_known_miscompilations_at_bfloat16s_tolerance(fault, card, monkeypatch):
    """Each spoils a small part of an RRDB, whose two scales of 0.2 would hide it in the output."""
    from fastvp.kernels.conv3x3.launchers import RowTiles

    conv, weight_grad, failures = RowTiles.dense_conv, RowTiles.dense_weight_grad, []

    def spoiled_conv(self, x, weight, out, epilogue):
        if (
            fault == "one layer reads the wrong rows"
            and weight.shape[:2] == (8, 16)
            and type(epilogue) is Activation
        ):
            weight = weight.clone()
            weight[:, :, 0, 0] = weight[:, :, 0, 1]
        conv(self, x, weight, out, epilogue)

    def spoiled_weight_grad(self, features, grads, layout, parts):
        if fault == "a weight gradient takes a stale tile":
            grads = grads.clone()
            grads[0, 0, :, 0] = grads[0, 0, :, 1]
        weight_grad(self, features, grads, layout, parts)

    def check_default(call):
        failures.append(first_use.check(call, call.candidates[0], call.plan(call.candidates[0])))
        return call.body(*call.args, call.pytorch)

    monkeypatch.setattr(RowTiles, "dense_conv", spoiled_conv)
    monkeypatch.setattr(RowTiles, "dense_weight_grad", spoiled_weight_grad)
    monkeypatch.setitem(proof._TOLERANCES, torch.float16, proof._TOLERANCES[torch.bfloat16])
    monkeypatch.setattr(proof, "RUNS", 1)
    arguments = DENSE_BLOCK.arguments(batch=1, width=8, growth=8, depth=3, blocks=2, size=(4, 6))
    with diverted(check_default):
        run(Target(DENSE_BLOCK, "triton", DEVICE), mapped(arguments, lambda _, x: x.half()))
    assert (
        any("differs from PyTorch" in str(each) for each in failures) if fault else failures == [None, None]
    )
