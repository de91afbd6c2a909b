import copy
import math

import pytest
import torch

import fastvp
from fastvp.models.export import onnx
from fastvp.models.local.tracker import Tracker
from fastvp.training.step import TrainStep


def drifting(velocity, size=(48, 64), frames=4, channels=3):
    """A clip (1, T, C, H, W) of a random texture that moves by exactly `velocity`, (right, down), each frame."""
    y, x = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    lengths, angles, phases = torch.rand(3, 40, 1, 1, 1)
    frequencies, t = 0.03 * 25**lengths, torch.arange(frames).view(-1, 1, 1)
    angles = 2 * math.pi * angles
    along = angles.cos() * (x - velocity[0] * t) + angles.sin() * (y - velocity[1] * t)
    grey = 0.5 + 0.03 * (frequencies * along + 2 * math.pi * phases).sin().sum(0)
    return grey[None, :, None].repeat(1, 1, channels, 1, 1)


@pytest.fixture
def model():
    """With no weight at zero, as after training."""
    model = fastvp.create_model("mmvp-local")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("size", [(1, 1), (5, 70), (33, 18)])
def test_it_starts_as_the_last_frame_at_any_size(size):
    frames = torch.rand(2, 4, 3, *size)
    assert torch.equal(fastvp.create_model("mmvp-local")(frames), frames[:, -1:])


def test_a_picture_that_has_stopped_stays_as_it_is_whatever_came_before(model):
    frames = torch.rand(1, 4, 3, 32, 32)
    frames[:, -1] = frames[:, -2]
    assert torch.equal(model(frames), frames[:, -1:])


@pytest.mark.parametrize(
    ("velocity", "levels"), [((0.3, -0.6), 4), ((-7.5, 4.2), 4), ((29, -18), 4), ((2, 1), 2)]
)
def test_the_tracker_finds_slow_and_fast_motion(velocity, levels):
    flows = Tracker(levels)(drifting(velocity, (160, 192), frames=2).mean(2))
    errors = (-2 * flows[0, 0, :, 20:-20, 24:-24] - torch.tensor(velocity).view(2, 1, 1)).norm(dim=0)
    assert errors.median() < 0.1


def test_motion_and_the_heat_map_point_where_things_go():
    model, frames = fastvp.create_model("mmvp-local"), drifting((8, -4), (96, 96))
    assert model.motion(frames)[0, :, 48, 48].tolist() == pytest.approx([8, -4], abs=0.2)
    heat = model.patch_motion(frames, 49, 42)
    row, column = divmod(int(heat.logits[0].argmax()), heat.logits.shape[2])
    assert heat.patch == (48, 40) and (row * heat.side, column * heat.side) == (44, 48)


def test_it_learns_on_crops_what_holds_at_another_size():
    model = fastvp.create_model("mmvp-local")
    step = TrainStep(model, optimizer="muon", lr=3e-3, loss="log-mse", clip_norm=1, precision="float32")
    for _ in range(25):
        clip = drifting(4 * torch.rand(2) - 2, (32, 32), frames=5)
        step(clip[:, :4], clip[:, 4:])
    clip = drifting((1.5, -1), (70, 90), frames=5)
    assert (model(clip[:, :4]) - clip[:, 4:]).square().mean() < 0.2 * (
        clip[:, 3] - clip[:, 4]
    ).square().mean()


def test_the_fast_paths_match_the_reference_through_a_rollout(model):
    frames = drifting((1.3, 0.4), (32, 48))

    def results():
        output = model(frames, horizon=2)
        gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
        assert all(gradient.any() for gradient in gradients)
        return output, torch.cat([gradient.flatten() for gradient in gradients])

    with fastvp.ops.record() as calls:
        fast = results()
    with fastvp.backend("reference"):
        exact = results()
    assert {("warp", "native"), ("window_matrices", "native")} <= set(calls)
    for got, wanted in zip(fast, exact, strict=True):
        assert (got - wanted).norm() < 2e-3 * wanted.norm()


def test_streams_rollouts_and_several_frames_agree(model):
    frames, stream = drifting((1, 2), (20, 36), frames=6), model.stream(horizon=2)
    streamed = [stream.push(frame) for frame in frames.unbind(1)][-1]
    first = model(frames[:, 2:])
    expected = torch.cat([first, model(torch.cat([frames[:, 3:], first], 1))], 1)
    torch.testing.assert_close(streamed, expected, rtol=0, atol=1e-4)

    longer = fastvp.create_model("mmvp-local", out_frames=2)
    longer.load_state_dict(model.state_dict())
    frames = drifting((1, 2), (32, 32))
    torch.testing.assert_close(longer(frames), model(frames, horizon=2), rtol=0, atol=1e-4)


def test_it_saves_and_loads(model, tmp_path):
    frames = drifting((1, 2))
    fastvp.save(model, tmp_path / "model.safetensors")
    assert torch.equal(fastvp.load(tmp_path / "model.safetensors")(frames), model(frames))


def test_16_bits_reach_only_the_networks(model):
    frames = drifting((2.5, 1))
    with torch.no_grad():
        exact = model(frames)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = model(frames)
        narrow = model.bfloat16()(frames.bfloat16())
    assert (
        mixed.dtype == torch.float32
        and (mixed - exact).abs().mean() < 0.02 * (exact - frames[:, -1:]).abs().mean()
    )
    assert narrow.dtype == torch.bfloat16 and (narrow - exact).abs().mean() < 3e-3


def test_its_weights_serve_other_channels_and_levels(model):
    grey = fastvp.create_model("mmvp-local", channels=1, levels=5)
    grey.load_state_dict(model.state_dict())
    frames = drifting((1, 2), (96, 96))
    assert (grey(frames[:, :, :1]) - model(frames)[:, :, :1]).abs().median() < 1e-4


@pytest.mark.parametrize(
    "setting", [{"in_frames": 2}, {"in_frames": 17}, {"levels": 99}, {"radius": 0}, {"width": 2.5}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fastvp.create_model("mmvp-local", **setting)


def test_torch_export_gives_the_same_frames():
    model = fastvp.create_model("mmvp-local", in_frames=3, levels=2, radius=1).eval()
    torch.nn.init.constant_(model.composer.trust, 0.1)
    torch.nn.init.normal_(model.predictor.head.weight, std=0.05)
    example, frames = (drifting(velocity, (21, 30), frames=3) for velocity in ((0, 0), (1.2, -0.7)))
    program = torch.export.export(model, (example,))
    assert "fastvp" not in program.graph_module.code
    torch.testing.assert_close(program.module()(frames), model(frames), rtol=0, atol=1e-4)


def test_rounding_alone_does_not_fail_the_check_of_an_onnx_graph(model):
    class Float64Session:
        def run(self, _, inputs):
            return [
                copy.deepcopy(model).double()(torch.from_numpy(inputs["frames"]).double()).float().numpy()
            ]

    with torch.no_grad():
        assert onnx._worst_error(Float64Session(), onnx._WithHorizon(model, None)) < onnx.TOLERANCE / 10
