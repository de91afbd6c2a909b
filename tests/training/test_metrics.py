import json

import numpy as np
import pytest
import torch

from fastvp.metrics import CONVENTIONS, Field, Scorer, format_scores, frames, psnr, ssim
from fastvp.metrics.perceptual import Unavailable, load_lpips

stock = pytest.importorskip("skimage.metrics")


def stock_ssim(x, y, data_range=1):
    x, y = x.double().numpy(), y.double().numpy()
    return stock.structural_similarity(x, y, data_range=data_range, channel_axis=0)


def stock_psnr(x, y, data_range=1):
    return stock.peak_signal_noise_ratio(y.double().numpy(), x.double().numpy(), data_range=data_range)


def pairs(shape):
    noise, flat = torch.rand(shape), torch.full(shape, 0.997)
    halves = flat * (torch.arange(shape[-1]) < shape[-1] // 2)
    yield noise, torch.rand(shape)
    yield noise, (noise + 1e-3 * torch.randn(shape)).clamp(0, 1)
    yield flat, flat - 0.31  # variances cancel here
    yield halves, flat - 0.4
    yield noise.bfloat16(), noise.mT.contiguous().mT


@pytest.mark.parametrize("shape", [(1, 7, 7), (3, 8, 45), (2, 77, 33), (3, 270, 260)])
@pytest.mark.parametrize("data_range", [1, 2])
def test_psnr_and_ssim_are_scikit_images(device, shape, data_range):
    xs, ys = zip(*pairs(shape), strict=True)
    for x, y in zip(xs, ys, strict=True):
        for ours, theirs in ((ssim, stock_ssim), (psnr, stock_psnr)):
            found = ours(x.to(device), y.to(device), data_range).item()
            assert found == pytest.approx(theirs(x, y, data_range), abs=1e-5)


@pytest.mark.parametrize("tile", [1, 3000, 1 << 20])
def test_tiles_and_batches_change_nothing(monkeypatch, tile):
    monkeypatch.setattr(frames, "CPU_TILE", tile)
    x, y = torch.rand(2, 2, 3, 2, 71, 20)
    x[0, 0, 1, -1, -1] = torch.nan  # stays in its frame
    wanted = torch.tensor([stock_ssim(a, b) for a, b in zip(x.flatten(0, 1), y.flatten(0, 1), strict=True)])
    torch.testing.assert_close(ssim(x, y), wanted.view(2, 3), equal_nan=True)


def test_bad_frames_are_named():
    x = torch.rand(1, 6, 9)
    for y, message in ((x, "at least 7x7"), (x.mT, "one shape"), (x.byte(), "floats")):
        with pytest.raises(ValueError, match=message):
            ssim(x, y)


def clips(noise, size=16):
    """One clip for each level of noise between the last frame and the targets."""
    last = torch.rand(len(noise), 3, size, size)
    target = last[:, None] + torch.tensor(noise).view(-1, 1, 1, 1, 1) * torch.randn(
        len(noise), 2, 3, size, size
    )
    return last, target + 0.1 * torch.randn_like(target), target


def scored(batch, *arguments, device="cpu", **options):
    scorer = Scorer(2, *arguments, device=device, **options)
    for part in zip(*(x.to(device).split(3) for x in batch), strict=True):
        scorer.update(*part)
    return json.loads(json.dumps(scorer.result(), allow_nan=False))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_conventions_steps_and_subsets_against_a_loop(device, convention):
    last, predicted, target = batch = clips([0.01, 2.0, 0.25, 0.02, 0.27, 0.03, 0.22])
    result = scored(batch, convention, device=device)
    assert result["convention"] == convention
    if convention == "mmvp":
        target = target.clamp(0, 1)
    members = {"all": list(range(7)), "easy": [0, 3, 5], "intermediate": [2, 4, 6], "hard": [1]}
    for name, guess in (("model", predicted), ("last_frame", last[:, None].expand_as(target))):
        rows = []
        for x, y in zip(guess.flatten(0, 1), target.flatten(0, 1), strict=True):
            clipped = x.clamp(0, 1)
            error = (x if convention == "openstl" else clipped) - y
            similarity = stock_ssim(clipped, y, 1 if convention == "standard" else 2)
            rows.append([error.square().sum(), error.abs().sum(), stock_psnr(clipped, y), similarity])
        table = np.array(rows, float).reshape(7, 2, 4)
        for subset, numbers in members.items():
            assert result["subsets"][subset]["clips"] == len(numbers)
            found = result["subsets"][subset][name]
            wanted = table[numbers].mean(0)
            for scores, row in zip([*found["steps"], found], [*wanted, wanted.mean(0)], strict=True):
                assert [scores[m] for m in ("mse", "mae", "psnr", "ssim")] == pytest.approx(row, rel=1e-5)


def test_a_field_is_scored_per_pixel_in_its_units_and_never_clipped():
    target = 3 * torch.randn(4, 2, 1, 8, 8)
    result = scored((target[:, 0], target + 0.5, target), "mmvp", field=Field(20.0, -10.0, 10.0))
    scores = result["subsets"]["all"]["model"]
    assert [scores[m] for m in ("mse", "mae", "psnr")] == pytest.approx([100, 10, 20 * np.log10(40)])


def test_repeated_frames_are_capped_and_counted():
    last = torch.rand(2, 1, 8, 8)
    still = last[:, None].repeat(1, 2, 1, 1, 1)
    result = scored((last, still / 2, still))
    assert result["subsets"]["all"]["last_frame"]["psnr"] == 100
    assert result["subsets"]["hard"]["model"]["psnr"] is None
    assert "count as 100 dB: 0 of the model's, and 4 of the repeated" in format_scores(result)


def test_tiny_frames_lose_only_ssim():
    subsets = scored(clips([0.1], size=5))["subsets"]
    assert list(subsets) == ["all"] and subsets["all"]["model"]["ssim"] is None
    assert subsets["all"]["model"]["psnr"] > 10


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_prediction_has_no_score(value):
    batch = clips([0.1])
    batch[1][0, 0, 0, 0, 0] = value
    with pytest.raises(FloatingPointError, match="not finite"):
        scored(batch)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_is_the_packages(alexnet, monkeypatch):
    import lpips
    import torchvision

    backbone = torchvision.models.alexnet()
    assert not backbone.load_state_dict(torch.load(alexnet), strict=False).unexpected_keys
    with monkeypatch.context() as patch:
        patch.setattr(torchvision.models, "alexnet", lambda **_: backbone)
        theirs = lpips.LPIPS(net="alex", verbose=False)
    ours = load_lpips((3, 31, 31), alexnet)
    for convention, channels, scale, shift in (
        ("standard", 3, 2, 1),
        ("openstl", 1, 2, 1),
        ("mmvp", 3, 1, 0),
    ):
        batch = [x[..., :channels, :, :].clamp(0, 1) for x in clips([0.1, 0.3], size=31)]
        wanted = theirs(*(x.flatten(0, 1) * scale - shift for x in batch[1:])).mean().item()
        found = scored(batch, convention, lpips=ours)["subsets"]["all"]["model"]["lpips"]
        assert wanted > 1e-3 and found == pytest.approx(wanted, rel=1e-5)


class MakesFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_lpips_says_why_it_is_missing(alexnet, tmp_path):
    torch.save({"features.0.weight": MakesFile(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "other.pth")
    for shape, weights, reason in [
        ((3, 32, 32), None, "could not be downloaded.*no network.*--lpips-weights"),
        ((3, 32, 32), tmp_path / "absent.pth", "is not a file"),
        ((3, 32, 32), tmp_path / "code.pth", "more than tensors"),
        ((3, 32, 32), tmp_path / "other.pth", "not torchvision's AlexNet"),
        ((2, 32, 32), alexnet, "2 channels"),
        ((3, 30, 64), alexnet, "31x31"),
    ]:
        with pytest.raises(Unavailable, match=reason):
            load_lpips(shape, weights)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_metrics_have_true_gradients(metric):
    x, y = (torch.rand(2, 1, 8, 9, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(metric, (x, y), check_forward_ad=True, fast_mode=True)
    torch.testing.assert_close(metric(x, y), metric(x.detach(), y.detach()))
    (gradient,) = torch.autograd.grad(metric(x, x.detach()).sum(), x)
    torch.testing.assert_close(gradient, torch.zeros_like(x))


def test_masked_cells_count_in_no_score():
    last, predicted, target = torch.rand(2, 1, 12, 16), *torch.rand(2, 2, 3, 1, 12, 16)
    masked, cut = Scorer(3), Scorer(3)
    masked.update(last, predicted, target, (torch.arange(16) < 9).expand_as(target))
    cut.update(last[..., :9], predicted[..., :9], target[..., :9])
    torch.testing.assert_close(masked.sums, cut.sums, equal_nan=True, rtol=1e-6, atol=1e-6)
