"""Whole models."""

import pytest
import torch
from torch import nn

from fastvp.patching import patch
from tests.patching import hosts
from tests.patching.compare import assert_same, patched_copy, step

WHOLE = {"motion_matrices", "resize_matrices", "compose", "dense_block"}
MODELS = {
    "unet": hosts.Authors,
    "unet without norms or filters": lambda: hosts.Authors(norms=False, filter_block=False),
    "direct, every scale": lambda: hosts.Authors(3, 2, True, unused=0, res_cat_img=False),
    "direct, one frame": lambda: hosts.Authors(2, 1, True, scales=2, shuffle_setting=False),
    "openstl": hosts.OpenStl,
}


@pytest.mark.parametrize("name", MODELS)
def test_results_gradients_and_statistics_stay(name, device):
    model = MODELS[name]().to(device)
    patched, x = patched_copy(model), model.clip().to(device)
    for training in True, False:
        assert set(assert_same(model.train(training), patched.train(training), x)) >= WHOLE
    if "filters" not in name:
        patched.load_state_dict(model.state_dict())
        x = model.clip((6, 2)).to(device).double()
        assert set(assert_same(model.double().train(), patched.double().train(), x)) >= WHOLE


def test_simvp_keeps_its_results_and_the_layouts_that_it_views(device):
    model = hosts.SimVP().to(device)
    patched, x = patched_copy(model), model.clip().to(device)
    assert assert_same(model, patched, x) == ["group_norm_silu"] * 4
    assert patched(x).is_contiguous()
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(patched(x), model(x), rtol=0, atol=0.1)
    for m in model, patched:
        m.dec.dec[1].conv.norm.register_forward_hook(lambda module, args, y: 2 * y.view(-1).view_as(y))
    assert assert_same(model, patched, x) == ["group_norm_silu"] * 3


@pytest.fixture
def pair():
    model = hosts.Authors().double()
    return model, patched_copy(model), model.clip().double()


def test_every_way_to_call_the_authors_model(pair):
    model, patched, x = pair
    calls = [
        lambda m, x: m(x[:, :4], inference=True),
        lambda m, x: m(x, False, True),
        lambda m, x: m.long_term_forward(x),
    ]
    for call in calls:
        assert "compose" in assert_same(model, patched, x, call)
    assert "compose" not in assert_same(model, patched, x, lambda m, x: m(input_image=x))
    assert list(patched(x)) == list(model(x)) and patched.feat_res == model.feat_res

    other = torch.cat([x[:, :4], x[:, 4:] * 0], 1)  # the target enters the filters' statistics, as before
    assert not torch.allclose(patched(other)["recon_img"], patched(x)["recon_img"], rtol=0, atol=1e-9)


def test_what_the_authors_handle_otherwise_goes_to_their_forward(pair):
    _, patched, x = pair
    swapped = torch.rand(2, 5, 16, 64, 3).double()  # the built area in another shape
    assert "compose" not in step(patched, swapped)[3]
    patched.config["loss_list"] = ["recon", "prev_recon"]
    assert "compose" not in step(patched, x)[3]


def test_a_model_that_cannot_be_made_small_is_skipped():
    model = hosts.Authors()
    model.config["mat_size"] = [[4, 4]]
    assert "no small copy" in patch(model).skipped[0].reason


def test_settings_are_read_at_each_call(pair):
    model, patched, x = pair
    for m in model, patched:
        m.config["filter_block"], m.predictor.predictor.bn1_1.momentum = False, 0.5
    assert "compose" in assert_same(model, patched, x)


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("res_unshuffle", False),
        ("predictor", True),
        ("predictor.predictor.bn1_1", True),
        ("encoder.stem.1", True),
    ],
)
def test_hooks_see_and_change_what_they_did(pair, name, whole):
    model, patched, x = pair
    seen = []

    def hook(module, args, output):
        seen.append(output)
        return (2 * output[0], output[1]) if isinstance(output, tuple) else 2 * output

    for m in model, patched:
        m.get_submodule(name).register_forward_hook(hook)
    assert ("compose" in assert_same(model, patched, x)) == whole
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


class Sharper(hosts.Authors):
    def logits(self, features, clips):
        return 1.01 * hosts.cosines(features, clips)


class Detached(hosts.Authors):
    def logits(self, features, clips):
        return hosts.cosines(features.detach(), clips)


class OneMoreKey(hosts.Authors):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) | {"note": torch.zeros(1)}


@pytest.mark.parametrize("kind", [Sharper, Detached, OneMoreKey])
def test_a_changed_model_keeps_its_forward_and_gets_the_parts(kind):
    model, patched = kind().eval(), kind().eval()
    patched.load_state_dict(model.state_dict())
    report = patch(patched)
    assert [(entry.name, "look-alike" in entry.reason) for entry in report.skipped] == [("", True)]
    assert {entry.kind for entry in report.replaced} == {"matrix predictor", "RRDB", "dense block"}
    if kind is not OneMoreKey:
        assert "compose" not in assert_same(model, patched, model.clip())


@pytest.mark.parametrize("direct", [False, True])
def test_the_predictor_alone_returns_its_embedding_too(direct, device):
    model = hosts.Predictor("in_conv", (4, 4), 4, 1 + direct, direct).to(device)
    patched, x = patched_copy(model), torch.randn(2, 3, 16, 16, device=device)
    assert assert_same(model, patched, x)
    assert not assert_same(model, patched, x, lambda m, x: m(x, softmax=True))


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.Conv2d(4, 4, 3, padding=2, dilation=2)],
)
def test_a_changed_predictor_is_called_as_it_is(layer):
    model, patched = hosts.Authors().eval(), hosts.Authors().eval()
    model.predictor.predictor.conv4_1, patched.predictor.predictor.conv4_1 = layer, layer
    patched.load_state_dict(model.state_dict())
    assert [entry.name for entry in patch(patched).skipped] == ["predictor"]
    x = model.clip()
    torch.testing.assert_close(patched(x), model(x))
    assert "compose" in step(patched, x)[3]


def test_sync_batch_norm_before_or_after_patching(pair):
    model, patched, x = pair
    patched = nn.SyncBatchNorm.convert_sync_batchnorm(patched)
    assert "compose" in assert_same(model, patched, x)
    patch(patched, strict=True)


def test_autocast_keeps_dtypes(device):
    model = hosts.OpenStl().to(device).eval()
    patched, x = patched_copy(model), model.clip().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = patched(x), model(x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03)
    ours.sum().backward()
    assert patched.hid.predictor.conv1.weight.grad.isfinite().all()


def test_a_whole_model_compiles_to_one_graph():
    model = hosts.Authors().eval()
    patched, x = patched_copy(model), model.clip()
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), model(x))
