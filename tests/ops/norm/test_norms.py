"""The fused norms beyond the contract: a module's own semantics, and statistics that stay exact."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastvp.nn.norm import norm_act, update_running
from fastvp.ops.core.dispatch import backend, record
from fastvp.ops.linear.mlp import mlp
from fastvp.ops.norm.batch_norm_act import batch_norm_act
from fastvp.ops.norm.group_norm_silu import group_norm_silu


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.fixture(params=["native", "triton"])
def place(request, device):
    """Selects each kernel in turn, and gives its device."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with backend(request.param):
        yield device if request.param == "triton" else torch.device("cpu")


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize(
    ("kind", "shape"), [(nn.BatchNorm2d, (2, 17, 3, 4)), (nn.BatchNorm3d, (1, 17, 2, 3, 2))]
)
def test_norm_act_is_the_module(kind, shape, options, device):
    ours = kind(17, **options).to(device)
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    theirs = copy.deepcopy(ours)
    for training in (True, True, False, True):
        x, residual = (channels_last(torch.randn(shape, device=device) + 1) for _ in range(2))
        with record() as calls:
            y = norm_act(x, ours.train(training), 0.1, residual)
        assert calls[0][1] != "reference"
        torch.testing.assert_close(y, residual + F.leaky_relu(theirs.train(training)(x), 0.1))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_norm_act_calls_any_other_module():
    x, hooked = channels_last(torch.randn(2, 16, 3, 3)), nn.BatchNorm2d(16)
    hooked.register_forward_hook(lambda _, __, y: -y)
    for norm in (nn.GroupNorm(2, 16), nn.SyncBatchNorm(16).eval(), hooked):
        torch.testing.assert_close(norm_act(x, norm, 0.0), norm(x).relu())


def test_a_refused_batch_leaves_the_statistics_alone():
    norm = nn.BatchNorm2d(16)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        norm_act(torch.randn(1, 16, 1, 1), norm, 0.0)
    assert norm.running_mean.count_nonzero() == 0


def test_update_running_takes_no_gradient_and_rests_in_eval_mode():
    x, ours, theirs = torch.randn(6, 3, requires_grad=True), nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    for training in (True, False):
        update_running(ours.train(training), x.mean(0), x.var(0, correction=0), 6)
        theirs.train(training)(x)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not ours.running_var.requires_grad


def test_variance_survives_a_large_mean(place):
    """E[x^2] - E[x]^2 gives nothing here."""
    x = torch.randn(4000, 4, device=place) + 1e4
    mean, var = torch.zeros(2, 4, device=place)
    batch_norm_act(x, None, None, mean, var, training=True, momentum=1.0)
    torch.testing.assert_close(mean.double(), x.double().mean(0), rtol=1e-6, atol=0)
    torch.testing.assert_close(var.double(), x.double().var(0), rtol=1e-3, atol=0)


def test_triton_reduces_several_tiles_in_a_program(device, monkeypatch):
    kernels = pytest.importorskip("fastvp.kernels.norm.passes")
    monkeypatch.setattr(kernels, "_PROGRAMS", 2)
    x, grad = torch.randn(2, 300, 64, device=device)
    found = []
    for name in ("triton", "reference"):
        leaf = x.clone().requires_grad_()
        with backend(name):
            y = batch_norm_act(leaf, None, None, None, None, training=True, slope=0.5)
        found.append((y, *torch.autograd.grad(y, leaf, grad)))
    torch.testing.assert_close(*found)


def test_a_float32_residual_stays_float32_under_autocast(place):
    x, residual = torch.randn(2, 6, 4, device=place)
    with torch.autocast(place.type, torch.float16):
        y = batch_norm_act(x.half(), None, None, None, None, training=True, residual=residual)
    wanted = residual + F.batch_norm(x, None, None, training=True).relu()
    torch.testing.assert_close(y, wanted, rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # NumPy, in the Triton interpreter
def test_silu_is_right_far_from_zero(place):
    x = torch.randn(1, 8, 2, 2, device=place)
    weight, bias = (
        torch.ones(8, device=place),
        torch.tensor([-1e4, -90, -30, -9, 9, 30, 90, 1e4], device=place),
    )
    wanted = F.silu(F.group_norm(x, 2, weight, bias))
    torch.testing.assert_close(group_norm_silu(x, 2, weight, bias), wanted, rtol=1e-5, atol=1e-30)


def test_thread_count_does_not_change_the_bits():
    x, weight, before = (
        torch.randn(3000, 40),
        torch.randn(24, 40, requires_grad=True),
        torch.get_num_threads(),
    )
    found = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with backend("native"):
                y = batch_norm_act(mlp(x, [weight]), None, None, None, None, training=True)
            found.append((y, *torch.autograd.grad(y, weight, y.detach().sin())))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


OUT_OF_MEMORY = """
import resource, torch, fastvp
from fastvp.runtime.memory import process_bytes
x, w = torch.randn(4096, 1024, 1, 1).to(memory_format=torch.channels_last), torch.ones(1024)
with fastvp.backend("native"), torch.no_grad():
    fastvp.ops.group_norm_silu(x[:1], 2, w, w)
    resource.setrlimit(resource.RLIMIT_DATA, (process_bytes("VmData") + (45 << 20), -1))
    try:
        fastvp.ops.group_norm_silu(x, 2, w, w)
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit on data")
def test_running_out_of_memory_inside_the_library_raises(gxx):
    assert "out of memory in norm_moments" in subprocess.check_output(
        [sys.executable, "-c", OUT_OF_MEMORY], text=True
    )
