"""MMVP against what the published code computes. See parity/README.md."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastvp.models.checkpoint.files import load
from fastvp.models.checkpoint.published import rename
from fastvp.ops.core.backends import machine
from fastvp.ops.core.dispatch import OPS, backend, record
from tests.machine import skip_if_lacking

PARITY = Path(__file__).parents[1] / "parity"
CASES = ["official-unet", "official-direct", "official-ablated", "openstl-grey"]
GPU = [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("reference", "torch", "auto", "fused")]
CPU = [(name, "cpu") for name in ("reference", "torch", "native", "auto", "triton")]

pytestmark = [pytest.mark.parametrize("case", CASES), pytest.mark.parametrize(("name", "where"), CPU + GPU)]


@pytest.fixture
def opened(case, name, where, no_tf32):
    """The model, the observed frames, the targets and the expected values, with the backend selected."""
    if name == "triton" and not machine.interpreting:
        pytest.skip("needs Triton's interpreter")
    if name == "triton" and not os.environ.get("FASTVP_SLOW_TESTS"):
        pytest.skip("takes minutes in the interpreter: set FASTVP_SLOW_TESTS=1")
    model = load(next((PARITY / case).glob("checkpoint.*"))).to(where)
    expected = load_file(PARITY / case / "expected.safetensors", device=where)
    frames = expected["frames"] / 255
    with backend(name), record() as log:
        yield model, frames[:, : model.config.in_frames], frames[:, model.config.in_frames :], expected
    for op, implementation in log:
        assert implementation == name or (name != "reference" and name not in OPS[op].public_names), op


def error(found, expected):
    assert found.shape == expected.shape
    return float((found.detach() - expected).norm() / expected.norm())


def ours(expected, prefix):
    renamed = {rename(key.removeprefix(prefix)): x for key, x in expected.items() if key.startswith(prefix)}
    return {key: x for key, x in renamed.items() if key is not None}


@torch.no_grad()
@skip_if_lacking()
def test_prediction(opened):
    model, frames, _, expected = opened
    seen = []
    model.predictor.register_forward_hook(lambda _, inputs, future: seen.append((inputs[0], future)))
    assert error(model(frames), expected["eval.output"]) < 1e-5
    ((past, future),) = seen
    assert error(past, expected["eval.past_logits"]) < 1e-5
    assert error(future, expected["eval.future_logits"]) < 1e-5


@skip_if_lacking()
def test_training_pass(opened):
    model, frames, targets, expected = opened
    output = model.train()(frames)
    loss = torch.nn.functional.mse_loss(output, targets)
    loss.backward()
    assert error(output, expected["train.output"]) < 1e-5
    assert loss.item() == pytest.approx(expected["train.loss"].item(), rel=1e-5)

    gradients, parameters = ours(expected, "grad."), dict(model.named_parameters())
    assert gradients.keys() == parameters.keys()
    whole = torch.cat([gradient.flatten() for gradient in gradients.values()])
    assert error(torch.cat([parameters[key].grad.flatten() for key in gradients]), whole) < 1e-4
    # A small gradient could hide in the whole. Those of biases before a norm are rounding alone.
    for key, gradient in gradients.items():
        assert (parameters[key].grad - gradient).norm() < 1e-3 * gradient.norm() + 1e-6 * whole.norm(), key

    statistics, buffers = ours(expected, "after."), dict(model.named_buffers())
    assert statistics.keys() >= {key for key in buffers if "running" in key}
    for key, value in statistics.items():
        assert error(buffers[key].float(), value.float()) < 1e-4, key
