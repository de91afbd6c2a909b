"""Streams and rollouts give what the model gives window by window, and work on each frame once."""

import pytest
import torch
from torch import nn

import fastvp
from fastvp.models.mmvp import model as mmvp

MMVP = dict(
    width=4, motion_width=2, downsample=(2, 2, 2), encoder_blocks=1, decoder_blocks=0, enhancer_blocks=0
)
SIAM = dict(width=4, translator_width=4, expansion=2, blocks=1, in_frames=3)
MODELS = {
    "unet": ("mmvp-ucf", MMVP),
    "direct": ("mmvp-kth", dict(MMVP, in_frames=3, out_frames=2, filter_block=False)),
    "wide": ("mmvp-kth", dict(MMVP, in_frames=4, out_frames=1, motion_width=40)),
    "long": ("mmvp-kth", dict(MMVP, in_frames=2, out_frames=3)),
    "local": ("mmvp-local", {}),
    "siam": ("siam-mnist", dict(SIAM, out_frames=2)),
}

pytestmark = pytest.mark.usefixtures("no_tf32")


def make(name="unet"):
    model = fastvp.create_model(MODELS[name][0], **MODELS[name][1])
    with torch.no_grad():  # untrained, the output would hardly depend on the matrices
        for layer, weight in model.named_parameters():
            weight.mul_(100 if layer == "predictor.head.weight" else 2 if weight.dim() > 1 else 1)
    return model.eval()


def video_for(model, length=7):
    return torch.rand(2, length, model.config.channels, 21, 35)


def pass_by_pass(model, frames, horizon):
    count = model.config.in_frames
    while frames.shape[1] < count + horizon:
        frames = torch.cat([frames, model(frames[:, -count:])], 1)
    return frames[:, count : count + horizon]


def assert_near(got, wanted):
    assert got.shape == wanted.shape and (got - wanted).norm() <= 1e-5 * wanted.norm()


def assert_streams(model, horizon=1, change=lambda: None):
    video, count, stream = video_for(model), model.config.in_frames, model.stream(horizon)
    video = video.to(next(model.parameters()).device)
    buffer = torch.empty_like(video[:, 0])
    for end in range(1, video.shape[1] + 1):
        if end == 6:
            change()
        got = stream.push(buffer.copy_(video[:, end - 1]))
        if end < count:
            assert got is None
            continue
        with torch.no_grad():
            assert_near(got, pass_by_pass(model, video[:, end - count : end], horizon))
        assert not got.requires_grad


@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_equals_window_by_window(name, horizon, device):
    assert_streams(make(name).to(device), horizon)


def test_large_frames_stream_without_whole_matrices(monkeypatch):
    monkeypatch.setattr(mmvp, "BUDGET", 2000)
    model = make()
    with fastvp.ops.record() as calls:
        assert_streams(model, 2)
    assert "stream_compose" in dict(calls) and "compose" not in dict(calls)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", ["unet", "siam"])
def test_a_rollout_has_the_gradients_of_its_passes(name, training):
    model = make(name).double().train(training)
    frames, results = video_for(model, model.config.in_frames).double(), []
    for output in model(frames, 3), pass_by_pass(model, frames, 3):
        grads = torch.autograd.grad(output.square().sum(), list(model.parameters()))
        results.append(torch.cat([x.flatten() for x in (output, *grads)]))
    assert_near(*results)


def test_each_frame_is_encoded_and_each_matrix_formed_once(monkeypatch):
    model, encoded, formed, real = make(), [], [], mmvp.motion_matrices
    model.encoder.register_forward_pre_hook(lambda _, args: encoded.append(len(args[0])))
    monkeypatch.setattr(mmvp, "motion_matrices", lambda x: (formed.append(x.shape[1] - 1), real(x))[1])
    video, stream = video_for(model, 9)[:1], model.stream()
    model(video[:, :4], horizon=6)
    assert (sum(encoded), sum(formed)) == (9, 2 * 8)
    for frame in video.unbind(1):
        stream.push(frame)
    assert (sum(encoded), sum(formed)) == (2 * 9, 4 * 8)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def subclass(method):
    def change(model):
        def changed(self, frames, *rest):
            return getattr(fastvp.MMVP, method)(self, frames.flip(1), *rest)

        model.__class__ = type("Reversed", (fastvp.MMVP,), {method: changed})

    return change


@pytest.mark.parametrize(
    "change",
    [
        subclass("predict"),
        subclass("forward"),
        lambda model: setattr(model, "predict", lambda frames: frames[:, :1] / 2),
        lambda model: model.register_forward_hook(lambda _, __, y: 2 * y),
        lambda model: setattr(model.encoder, "stem", nn.Sequential(model.encoder.stem, Centred())),
        lambda model: model.filters[0].append(nn.BatchNorm2d(4, track_running_stats=False).eval()),
        lambda model: model.predictor.pre1.register_forward_hook(lambda _, __, y: -y),
        lambda model: setattr(model.encoder.stem, "padding_mode", "circular"),
        lambda model: model.train(),
        lambda model: model.load_state_dict(make().state_dict()),
    ],
)
def test_a_stream_follows_changes_to_the_model(change):
    model = make()
    assert_streams(model, 1, lambda: change(model))


def test_a_bad_frame_is_named_and_leaves_the_stream_whole():
    model = make()
    video, stream = video_for(model), model.stream()
    for frame in video[:, :3].unbind(1):
        stream.push(frame)
    with pytest.raises(ValueError, match=r"\(2, 3, 21, 34\).*earlier ones were \(2, 3, 21, 35\).*reset"):
        stream.push(video[:, 3, ..., 1:])
    with pytest.raises(ValueError, match=r"frame must have shape \(B, 3, H, W\)"):
        stream.push(video[0, 3])
    assert_near(stream.push(video[:, 3]), model(video[:, :4]))
    stream.reset()
    assert stream.push(video[:, 3, ..., 1:]) is None
    with pytest.raises(ValueError, match="horizon"):
        model.stream(0)


@pytest.mark.parametrize("name", ["encoder.downs.1", "enhancer", "predictor.up1.conv"])
def test_hooks_see_whole_batches(name, monkeypatch):
    model, shapes = make(), []
    frames = video_for(model, 4)
    model.get_submodule(name).register_forward_hook(lambda _, __, y: shapes.append(y.shape))
    model(frames)
    monkeypatch.setattr(mmvp, "BUDGET", 1)
    with torch.no_grad():
        model(frames)
    assert len(shapes) == 2 and shapes[0] == shapes[1]
