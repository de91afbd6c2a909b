import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastvp
from fastvp.models.mmvp import model as mmvp
from fastvp.models.mmvp.frame_networks import Down

TINY = dict(
    width=4, motion_width=4, downsample=(2, 2, 2), encoder_blocks=1, decoder_blocks=1, enhancer_blocks=1
)
DIRECT = dict(predictor="direct", in_frames=3, out_frames=2, channels=1)
SETTINGS = {
    "unet": {},
    "direct": DIRECT,
    "direct-one": dict(DIRECT, in_frames=2, out_frames=1),
    "wide": dict(DIRECT, motion_width=40),
    "ablated": dict(filter_block=False, sources=(), downsample=(4, 2, 2)),
    "all-sources": dict(sources=("f0", "f1", "frames"), filter_width=3, enhancer_width=6),
}

pytestmark = pytest.mark.usefixtures("no_tf32")


def tiny(**settings):
    model = fastvp.create_model("mmvp-ucf", **{**TINY, **settings})
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.normal_(module.weight)  # negative scales too: they turn a maximum into a minimum
            nn.init.normal_(module.bias, std=0.3)
    return model


def clip(model, size=(40, 48), batch=2):
    parameter = next(model.parameters())
    return torch.rand(batch, model.config.in_frames, model.config.channels, *size).to(parameter)


def step(model, frames):
    """The output, the gradients and the buffers."""
    output = model(frames)
    output.square().mean().backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    return output, grads, torch.cat([torch.zeros(1).to(grads), *(b.flatten() for b in model.buffers())])


def assert_near(got, wanted, tolerance):
    assert got.shape == wanted.shape
    assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


@pytest.mark.parametrize(("preset", "count"), [("mmvp-ucf", 2_742_527), ("mmvp-ucf-mini", 698_407)])
def test_parameter_count(preset, count):
    assert sum(p.numel() for p in fastvp.create_model(preset).parameters()) == count


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", SETTINGS)
def test_fast_path_equals_the_reference(name, recompute, training, device):
    model = tiny(**SETTINGS[name], recompute=recompute).to(device).train(training)
    exact = tiny(**SETTINGS[name]).to(device, torch.float64).train(training)
    exact.load_state_dict(model.state_dict())
    frames = clip(model)
    with fastvp.backend("reference"):
        wanted = step(exact, frames.double())
    for got, truth, tolerance in zip(step(model, frames), wanted, (1e-5, 1e-4, 1e-5), strict=True):
        assert_near(got, truth, tolerance)


def test_predictor_gradients_are_right_on_their_own_scale(device):
    """In a whole model the decoder's hide them. The input is small, so that no activation rounds across zero."""
    for settings in ({}, DIRECT, dict(recompute=True)):
        predictor = tiny(**settings).predictor.to(device)
        exact = copy.deepcopy(predictor).double()
        exact.recompute = False
        logits = torch.randn(2, predictor.in_frames - 1, 9, 24, device=device)
        results = []
        for module, x in (predictor, logits), (exact, logits.double()):
            future = module(x.requires_grad_(), (6, 4))
            grads = torch.autograd.grad(future.sin().sum(), [x, *module.parameters()])
            results.append([future, grads[0], torch.cat([g.flatten() for g in grads[1:]])])
        for got, truth in zip(*results, strict=True):
            assert_near(got, truth, 1e-4)


def test_wide_predictor_over_two_frames_in_bfloat16():
    """PyTorch's own CPU weight gradient is wrong here."""
    predictor = tiny(**SETTINGS["wide"]).predictor
    logits, grads = torch.randn(1, 2, 8, 64), []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss = predictor(logits, (8, 8)).float().square().sum()
        grads += torch.autograd.grad(loss, predictor.time1.conv.weight)
    assert_near(*grads, 0.3)


def test_default_is_the_fast_path():
    model = tiny()
    with fastvp.ops.record() as calls:
        model(clip(model, (128, 128), 1))
    assert {how for op, how in calls if op in ("dense_block", "norm_conv")} == {"native"}
    assert ("compose", "torch") in calls


def kept_bytes(model, frames):
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        model(frames)
    return sum(storages.values())


def test_kept_for_backward(device):
    model = fastvp.create_model("mmvp-ucf").to(device)
    frames = clip(model, (192, 192), 1)
    with fastvp.backend("reference"):
        reference = kept_bytes(model, frames)
    fast = kept_bytes(model, frames)
    assert fast < 0.4 * reference
    assert kept_bytes(fastvp.create_model("mmvp-ucf", recompute=True).to(device), frames) < 0.5 * fast


@pytest.mark.parametrize("size", [(59, 59), (1, 1), (17, 70)])
def test_any_size_is_padded_and_cropped(size):
    model = tiny().eval()
    frames = clip(model, size)
    padded = F.pad(frames.flatten(0, 1), (0, -size[1] % 16, 0, -size[0] % 16), "replicate").unflatten(
        0, (2, 4)
    )
    torch.testing.assert_close(model(frames), model(padded)[..., : size[0], : size[1]])


@pytest.mark.parametrize("name", ["unet", "direct"])
def test_horizon_cuts_and_rolls_out(name):
    model = tiny(**SETTINGS[name]).eval()
    frames = clip(model, (20, 20))
    first = model(frames)
    second = model(torch.cat([frames, first], 1)[:, -frames.shape[1] :])
    torch.testing.assert_close(
        model(frames, horizon=first.shape[1] + 1), torch.cat([first, second[:, :1]], 1)
    )
    torch.testing.assert_close(model(frames, horizon=1), first[:, :1])


@pytest.mark.parametrize("name", ["unet", "direct", "wide"])
def test_inference_in_pieces_equals_the_whole(name, monkeypatch, device):
    model = tiny(**SETTINGS[name]).to(device).eval()
    frames = clip(model, (48, 80))
    wanted = model(frames)
    monkeypatch.setattr(mmvp, "BUDGET", 13 * 6 * 60 * model.config.motion_width)
    with torch.no_grad(), fastvp.ops.record() as calls:
        assert_near(model(frames), wanted, 1e-5)
    ran = {op for op, _ in calls}
    assert "stream_compose" in ran and "compose" not in ran


def test_training_mode_never_streams(monkeypatch):
    model = tiny()
    frames = clip(model)
    wanted = model(frames)
    monkeypatch.setattr(mmvp, "BUDGET", 1)
    with torch.no_grad():
        assert_near(model(frames), wanted, 1e-5)


def test_the_shortcut_equals_its_layer_at_a_width_where_pytorch_corrupts_memory():
    down, exact = Down(4, 2), Down(4, 2).double()
    exact.load_state_dict(down.state_dict())
    x = torch.randn(8, 4, 33, 64).contiguous(memory_format=torch.channels_last)
    with fastvp.backend("reference"):
        wanted = torch.autograd.grad(exact(x.double()).square().sum(), exact.shortcut.weight)
    assert_near(*torch.autograd.grad(down(x).square().sum(), down.shortcut.weight), *wanted, 1e-5)


def test_empty_batch():
    model = tiny().eval()
    assert model(clip(model, batch=0)).shape == (0, 1, 3, 40, 48)


def test_replaced_predictor_and_matrices():
    class Persistence(nn.Module):
        def forward(self, logits, grid):
            return 50 * logits[:, -1:]

    model = fastvp.MMVP(fastvp.MMVPConfig(**TINY), Persistence()).eval()
    frames = clip(model)
    past, future, grid = model.matrices(frames)
    assert grid == (6, 6) and past.shape == (2, 3, 36, 36)
    assert torch.equal(future, 50 * past[:, -1:])
    assert model(frames).shape == (2, 1, 3, 40, 48)
    model.predictor = nn.Bilinear(1, 1, 1)
    model.predictor.forward = lambda logits, grid: logits
    with pytest.raises(ValueError, match="the predictor's output"):
        model(frames)


@pytest.mark.parametrize(
    "name",
    ["encoder.rrdbs.0.blocks.1.convs.2", "encoder.rrdbs.0.blocks.0", "predictor.pre1.norm", "predictor.up1"],
)
def test_hooks_inside_fused_stretches_fire(name):
    model = tiny().eval()
    frames, seen = clip(model), []
    wanted = model(frames)
    model.get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    assert_near(model(frames), wanted, 1e-5)
    assert seen == [name]


def test_autocast_returns_the_frames_dtype(device):
    model = tiny().to(device).eval()
    frames = clip(model)
    with torch.autocast(device.type, torch.bfloat16):
        output = model(frames)
    assert output.dtype == torch.float32
    assert_near(output, model(frames), 1e-2)


@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
def test_compiles_as_one_graph(recompute, monkeypatch, device):
    torch.compiler.reset()  # or the sizes of other tests make this one trace symbolic ones, for a minute
    monkeypatch.setattr("fastvp.nn.predictor.layers.CHUNKS", 2)
    model = tiny(recompute=recompute, decoder_blocks=0, enhancer_blocks=0).to(device)
    compiled = copy.deepcopy(model)
    compiled.compile(fullgraph=True, backend="aot_eager")
    frames = clip(model)
    for got, wanted in zip(step(compiled, frames), step(model, frames), strict=True):
        assert_near(got, wanted, 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(in_frames=5), "U-Net predictor maps 4 frames to 1"),
        (dict(out_frames=2), "U-Net predictor maps 4 frames to 1"),
        (dict(predictor="direct", in_frames=1), "2 frames in"),
        (dict(predictor="lstm"), "predictor must be"),
        (dict(downsample=(2, 3, 2)), "downsample"),
        (dict(sources="frames"), "sources"),
        (dict(width=2.5), "width"),
        (dict(filter_block="no"), "filter_block"),
        (dict(depth=3), "no setting 'depth'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fastvp.create_model("mmvp-ucf", **settings)


def test_bad_calls_are_named():
    model = tiny()
    with pytest.raises(ValueError, match=r"frames must have shape \(B, 4, 3, H, W\)"):
        model(torch.rand(1, 5, 3, 32, 32))
    with pytest.raises(TypeError, match=r"frames.*floating"):
        model(torch.zeros(1, 4, 3, 32, 32, dtype=torch.uint8))
    with pytest.raises(ValueError, match="horizon"):
        model(clip(model), horizon=0)


@pytest.mark.parametrize("grad", [True, False], ids=["training", "inference"])
def test_dense_blocks_take_images_in_groups(grad, monkeypatch):
    monkeypatch.setattr("fastvp.csrc.conv3x3.bindings.CACHED_VALUES", 2 * 10 * 7 * 9)
    block, x = fastvp.nn.RRDB(4), torch.randn(5, 4, 7, 9, requires_grad=True)
    results = []
    for name in ("native", "reference"):
        with fastvp.backend(name), torch.set_grad_enabled(grad):
            y = block(x)
        results.append(
            [y, *(torch.autograd.grad(y.square().sum(), [x, *block.parameters()]) if grad else ())]
        )
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted, 1e-5)
