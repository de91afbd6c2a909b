"""Muon, the average of the weights, clipping, losses and rollouts, each against its plain formula."""

import copy

import pytest
import torch
from torch import nn

from fastvp.metrics import Loss, ssim
from fastvp.metrics.losses import LOSSES
from fastvp.models.presets import create_model
from fastvp.training.muon import orthogonalise
from fastvp.training.step import TrainStep
from tests.training.support import NARROW, Tiny


def by_svd(x):
    """Five Newton-Schulz steps, applied to the singular values themselves."""
    u, s, v = torch.linalg.svd(x.double() / x.double().norm().clamp_min(1e-7), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).float()


@pytest.mark.parametrize("exact", [True, False])
def test_batched_steps_are_those_of_each_matrix(exact):
    low_rank = torch.randn(2, 24, 1) @ torch.randn(2, 1, 200)
    graded = torch.randn(1, 24, 24) * torch.logspace(0, -6, 24)
    stacks = [torch.randn(3, 24, 50), 1e4 * low_rank, graded, torch.zeros(1, 24, 30)]
    for stack, found in zip(stacks, orthogonalise(stacks, exact), strict=True):
        torch.testing.assert_close(found, torch.stack([by_svd(x) for x in stack]), atol=2e-2, rtol=0)


def test_muon_clipping_and_the_average_are_the_plain_loop():
    shapes = [(2, 6, 1), (6, 6, 3), (6, 6, 3), (6, 1, 3), (1, 2, 1)]  # tall, alike, wide, and vectors
    model = nn.Sequential(*(nn.Conv2d(*shape, padding="same") for shape in shapes), nn.BatchNorm2d(2))
    model[1].to(memory_format=torch.channels_last)
    model[0].unused = nn.Parameter(torch.randn(6, 2, 1, 1))
    plain = copy.deepcopy(model)
    step = TrainStep(model, optimizer="muon", lr=0.02, weight_decay=0.1, clip_norm=0.05, average=0.25)
    matrices = {plain[i].weight: 0 for i in range(3)}
    others = [p for p in plain.parameters() if p not in matrices and p is not plain[4].bias]
    adamw = torch.optim.AdamW(others, 0.02, weight_decay=0.1)
    mean = copy.deepcopy(plain.state_dict())
    for decay in (1 / 10, 2 / 11, 0.25, 0.25):
        x, y = torch.randn(2, 3, 2, 5, 5)
        step(x, y)
        plain.zero_grad()
        (plain(x) - y).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        adamw.step()
        for p in matrices:
            matrices[p] = 0.95 * matrices[p] + 0.05 * p.grad
            ahead = (0.05 * p.grad + 0.95 * matrices[p]).flatten(1)
            change = 0.2 * max(ahead.shape) ** 0.5 * by_svd(ahead).view(p.shape)
            p.data.mul_(1 - 0.02 * 0.1).sub_(0.02 * change)
        mean = {name: decay * mean[name] + (1 - decay) * x for name, x in plain.state_dict().items()}

    def check(
        wanted,
    ):  # BatchNorm leaves the biases before it a gradient of rounding errors, which Adam blows up
        for name in ("0.weight", "0.unused", "1.weight", "2.weight", "3.weight", "5.bias", "5.running_var"):
            torch.testing.assert_close(model.state_dict()[name], wanted[name], atol=5e-4, rtol=0)

    with step.averaged():
        check(mean)
    check(plain.state_dict())


def test_each_loss_is_its_formula():
    x, y = torch.rand(2, 3, 2, 1, 9, 12)
    wanted = {
        "mse": (x - y).square().mean(),
        "l1": (x - y).abs().mean(),
        "charbonnier": torch.hypot(x - y, torch.tensor(1e-3)).mean(),
        "log-mse": ((x - y).square().mean((1, 2, 3, 4)) + 1e-4).log().mean(),
        "ssim": 1 - ssim(x, y).mean().float(),
    }
    torch.testing.assert_close({name: Loss(name)(x, y) for name in LOSSES}, wanted)
    for text in (
        "l1+0.2*ssim+1e+1*log-mse",
        " MAE + SSIM * .2 + 10 log_mse",
        "0.5l1+2e-1*ssim+10*LogMSE+0.5*l1",
    ):
        assert str(Loss(text)) == "l1+0.2*ssim+10.0*log-mse"
        torch.testing.assert_close(
            Loss(text)(x, y), wanted["l1"] + 0.2 * wanted["ssim"] + 10 * wanted["log-mse"]
        )


@pytest.mark.parametrize(
    "text", ["", "huber", "l1+", "l1+ ", "l1-ssim", "-1*l1", "0*l1", "1e999*l1", "0,5*l1"]
)
def test_bad_losses_are_named(text):
    with pytest.raises(ValueError, match="loss"):
        Loss(text)


@pytest.mark.parametrize("name", LOSSES)
def test_masked_cells_are_not_in_the_loss_or_fed_back(name):
    model, clips = Tiny(dropout=0), torch.rand(2, 4, 3, 9, 14)
    clips[..., 10:] = 0
    with torch.no_grad():
        first = model(clips[:, :2]) * (torch.arange(14) < 10)
        both = torch.cat([first, model(torch.cat([clips[:, 1:2], first], 1))], 1)
    wanted = Loss(name)(both[..., :10], clips[:, 2:, ..., :10])
    clips[..., 10:] = torch.nan
    torch.testing.assert_close(TrainStep(model, loss=name, masked=True)(clips[:, :2], clips[:, 2:]), wanted)
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("targets", [1, 4, 6])
def test_any_number_of_targets_is_the_models_own_rollout(targets):
    model, clips = create_model("siam-taxibj", **NARROW["siam"]), torch.rand(2, 4 + targets, 2, 8, 8)
    plain = copy.deepcopy(model)
    wanted = (plain(clips[:, :4], horizon=targets) - clips[:, 4:]).square().mean()
    wanted.backward()
    torch.testing.assert_close(TrainStep(model)(clips[:, :4], clips[:, 4:]), wanted.detach())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


@pytest.mark.parametrize("shape", [(1, 1, 3, 8, 8), (2, 1, 1, 8, 8), (2, 3, 8, 8), (2, 1, 3, 8, 1)])
def test_targets_are_never_broadcast(shape):
    with pytest.raises(ValueError, match="the model predicts"):
        TrainStep(Tiny())(torch.rand(2, 2, 3, 8, 8), torch.rand(shape))
