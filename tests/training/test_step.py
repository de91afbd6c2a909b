import copy
import subprocess
import sys

import pytest
import torch

from fastvp.models.presets import create_model
from fastvp.runtime.precision import choose_dtype
from fastvp.training.step import OPTIMIZERS, TrainStep
from tests.training.support import NARROW

RATES = (1e-2, 0.0, 3e-3, 1e-3)


def small():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize("accumulate", [1, 2, 9])
def test_it_is_the_plain_loop_however_the_batch_is_split(optimizer, accumulate):
    model = small()
    plain = copy.deepcopy(model)
    step = TrainStep(model, optimizer=optimizer, weight_decay=0.1, accumulate=accumulate)
    stock = OPTIMIZERS[optimizer](plain.parameters(), weight_decay=0.1)
    for rate in RATES:
        x, y = torch.randn(2, 5, 4)
        stock.param_groups[0]["lr"] = rate
        stock.zero_grad()
        loss = (plain(x) - y).square().mean()
        loss.backward()
        stock.step()
        torch.testing.assert_close(step(x, y, rate), loss.detach())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_bfloat16_computes_in_it_and_keeps_float32_weights():
    model, seen = small(), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    loss = TrainStep(model, precision="bfloat16")(*torch.randn(2, 5, 4))
    assert (seen, loss.dtype, model[0].weight.dtype) == ([torch.bfloat16], torch.float32, torch.float32)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_the_default_is_bfloat16_where_the_gpu_has_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_dtype("auto", torch.device("cuda")) == dtype


@pytest.mark.parametrize(("native", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_the_default_is_bfloat16_where_the_processor_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr("fastvp.runtime.precision.cpu_multiplies_bfloat16", lambda: native)
    assert choose_dtype("auto", torch.device("cpu")) == dtype
    assert choose_dtype("float32", torch.device("cpu")) == torch.float32


def test_a_state_of_another_model_is_refused():
    with pytest.raises(ValueError, match=r"differ at model\.0\.bias"):
        TrainStep(small()).restore(TrainStep(torch.nn.Linear(4, 4)).state())


def test_it_needs_nothing_from_the_train_extra():
    code = (
        "import sys, fastvp.training.step; sys.exit(bool({'lightning', 'yaml', 'av'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def on_gpu(preset, **overrides):
    model = create_model(preset, **NARROW[preset[:4]] | {"width": 16} | overrides).cuda()
    config = model.config
    clips = torch.rand(len(RATES), 4, config.in_frames + config.out_frames, config.channels, 64, 64).cuda()
    return model, [batch.split([config.in_frames, config.out_frames], 1) for batch in clips]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "overrides", "options"),
    [
        ("mmvp-ucf", {"encoder_blocks": 1, "motion_width": 8}, {}),
        ("mmvp-ucf", {"encoder_blocks": 1, "motion_width": 8, "recompute": True}, {"accumulate": 2}),
        ("mmvp-mnist", {"motion_width": 32}, {"precision": "float32"}),
        ("siam-taxibj", {}, {}),
        ("siam-taxibj", {}, {"optimizer": "muon", "average": 0.9, "clip_norm": 1, "loss": "l1+ssim"}),
    ],
)
def test_graphs_take_the_same_steps_as_eager_calls(monkeypatch, preset, overrides, options):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, batches = on_gpu(preset, **overrides)
    eager, graphed = TrainStep(copy.deepcopy(model), graphs=False, **options), TrainStep(model, **options)
    for batch, rate in zip(batches, RATES, strict=True):
        torch.testing.assert_close(graphed(*batch, rate), eager(*batch, rate))
    assert graphed.graphed and not eager.graphed
    torch.testing.assert_close(graphed.state(), eager.state())  # warm-up left no trace


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("preset", ["mmvp-ucf", "siam-taxibj"])
def test_a_step_never_waits_for_the_gpu(preset, graphs):
    model, batches = on_gpu(preset)
    step = TrainStep(model, graphs=graphs, optimizer="muon", average=0.9, clip_norm=1)
    step(*batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(*batches[1], 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
