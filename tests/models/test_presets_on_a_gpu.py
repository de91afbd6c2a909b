"""Each whole preset on a GPU against the reference, in each precision that users get."""

import copy
import warnings

import pytest
import torch

import fastvp
from fastvp.models.presets import PRESETS
from fastvp.ops.core.first_use import KernelWarning

pytestmark = pytest.mark.gpu
#: The autocast dtype, and whether convolutions and products may use TF32. PyTorch's default is the second.
PRECISIONS = {
    "float32": (None, False, False),
    "default": (None, True, False),
    "tf32": (None, True, True),
    "bfloat16": (torch.bfloat16, True, False),
}


def passes(model, frames, selected, dtype=None):
    """The training output, all the gradients as one vector, and the output at inference."""
    model = copy.deepcopy(model)
    with fastvp.backend(selected), torch.autocast("cuda", dtype, enabled=dtype is not None):
        output = model(frames)
        with torch.no_grad():
            predicted = model.eval()(frames)
    gradients = torch.autograd.grad(
        (output - 0.3).square().mean(), model.parameters(), materialize_grads=True
    )
    return [x.detach().double() for x in (output, torch.cat([g.flatten() for g in gradients]), predicted)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_on_its_kernels_matches_the_reference(preset, precision, no_tf32, monkeypatch):
    monkeypatch.setattr(
        "fastvp.ops.core.first_use.CLEARLY", 0
    )  # the kernels run even where PyTorch is faster
    model = fastvp.create_model(preset).cuda()
    size = [min(side, 256) for side in PRESETS[preset].size]
    frames = torch.rand(2, model.config.in_frames, model.config.channels, *size, device="cuda")
    exact = passes(copy.deepcopy(model).double(), frames.double(), "reference")
    dtype, torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = PRECISIONS[precision]
    stock = passes(model, frames, "reference", dtype)
    with warnings.catch_warnings(), fastvp.ops.record() as log:
        warnings.simplefilter("error", KernelWarning)
        ours = passes(model, frames, "auto", dtype)
    assert {"triton", "native"} & {served for _, served in log}
    for name, got, peer, truth in zip(("output", "gradients", "inference"), ours, stock, exact, strict=True):
        assert (got - truth).norm() <= max(1e-4 * truth.norm(), 3 * (peer - truth).norm()), name
