"""Checkpoints of the authors' code and of OpenSTL, in the forms that real files take."""

import argparse
import collections
import dataclasses
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fastvp.models.checkpoint.files import load, save
from fastvp.models.checkpoint.pickled import read_pickled
from fastvp.models.export.authors import export_authors
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP

PARITY = Path(__file__).parents[2] / "parity"
AUTHORS = PARITY / "official-direct" / "checkpoint.pth"
OPENSTL = PARITY / "openstl-grey" / "checkpoint.ckpt"
SMALL = MMVPConfig(3, 4, 1, 4, 4, (2, 2, 2), encoder_blocks=1, decoder_blocks=1, enhancer_blocks=1)


@pytest.fixture
def weights():
    return {name.removeprefix("module."): x for name, x in read_pickled(AUTHORS)["model_state_dict"].items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "latest.pth"


def assert_loads_like(path, original=AUTHORS):
    loaded, model = load(path), load(original)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def edit_pickle(path, old, new):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    (name,) = (name for name in members if name.endswith("data.pkl"))
    assert old in members[name]
    members[name] = members[name].replace(old, new)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


GREY = {"channels": 1, "predictor": "direct"}
SETTINGS = {
    "official-unet": {
        "downsample": (2, 4, 2),
        "encoder_blocks": 2,
        "decoder_blocks": 2,
        "enhancer_blocks": 2,
    },
    "official-direct": {**GREY, "in_frames": 5, "out_frames": 3},
    "official-ablated": {"filter_block": False, "sources": ("f0", "f1")},
    "openstl-grey": {**GREY, "out_frames": 2, "motion_width": 6, "enhancer_width": 4, "offset": 0.0},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings_are_inferred_and_survive_our_format(case, tmp_path):
    original = next((PARITY / case).glob("checkpoint.*"))
    model = load(original)
    assert model.config == dataclasses.replace(SMALL, **SETTINGS[case])
    save(model, tmp_path / "ours.safetensors")
    assert_loads_like(tmp_path / "ours.safetensors", original)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("write", [torch.save, save_file])
def test_a_bare_state_dict(weights, path, prefix, write):
    write({prefix + name: x for name, x in weights.items()}, path)
    assert_loads_like(path)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
@pytest.mark.parametrize("zipped", [True, False])
def test_numpy_1_and_2_values(weights, path, core, zipped):
    schedule = {"T_period": [np.int64(30)], "restarts": np.cumsum([30, 60]), "ratio": np.float32(0.5)}
    saved = {"model_state_dict": weights, "best_psnr": np.float64(30.3), "scheduler_state_dict": schedule}
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    here = np.float64(0).__reduce__()[0].__module__.removesuffix(".multiarray").encode()
    if zipped:
        edit_pickle(path, here, core)
    else:
        path.write_bytes(path.read_bytes().replace(here, core))
    assert_loads_like(path)


def test_compiled_submodules(weights, path):
    torch.save({name.replace("encoder.", "encoder._orig_mod."): x for name, x in weights.items()}, path)
    assert_loads_like(path)


def prefixed(prefix, weights):
    return {prefix + name: x for name, x in weights.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda raw, ema: {"model_state_dict": raw, "ema_state_dict": prefixed("module.", ema)},
        lambda raw, ema: {"model": raw, "model_ema": {k: x for k, x in ema.items() if "running" not in k}},
        lambda raw, ema: {"state_dict": prefixed("model.", raw) | prefixed("ema.module.", ema)},
        lambda raw, ema: {
            "ema": prefixed("online_model.", raw) | prefixed("ema_model.", ema) | {"step": torch.ones(())}
        },
    ],
)
def test_ema_weights_beside_the_raw_ones(weights, path, pack):
    average = {name: x.clone() for name, x in weights.items()}
    average["enhancer.outconv.conv.bias"] += 1
    torch.save(pack(weights, average), path)
    assert_loads_like(path)
    assert torch.equal(load(path, ema=True).enhancer.head.bias, average["enhancer.outconv.conv.bias"])


def test_ema_weights_alone(weights, path):
    torch.save(prefixed("module.", weights) | {"n_averaged": torch.tensor(3)}, path)
    assert_loads_like(path)
    with pytest.raises(ValueError, match="no separate EMA weights"):
        load(AUTHORS, ema=True)


@pytest.mark.parametrize("steps", [2, 60])
@pytest.mark.parametrize("contrast", [0.1, 1])
@pytest.mark.parametrize(("offset", "gain"), [(0.5, 1), (0, 255)])
def test_the_image_range_is_told_from_the_statistics(offset, gain, contrast, steps, path):
    model = MMVP(dataclasses.replace(SMALL, offset=offset, gain=gain, decoder_blocks=0, enhancer_blocks=0))
    frames = load_file(PARITY / "official-unet" / "expected.safetensors")["frames"][:1, :4] / 255
    with torch.no_grad():
        features = model.encoder((0.5 + contrast * (frames[0] - 0.5) - offset) * gain)[2]
        for _ in range(steps):
            model.filters[0](features)
    export_authors(model, path)
    torch.save(read_pickled(path)["model_state_dict"], path)
    assert load(path).config == model.config


def test_a_gain_of_255_gives_the_model_frames_on_0_to_255():
    scaled, plain = load(AUTHORS, img_range=255), load(AUTHORS)
    frames = torch.rand(1, 5, 1, 16, 32)
    torch.testing.assert_close(scaled(frames), (plain(255 * frames + 0.5) - 0.5) / 255)


def test_without_statistics_the_loss_tells_the_range_or_the_user_is_asked(path):
    saved = read_pickled(PARITY / "official-ablated" / "checkpoint.pth")
    torch.save({"model_state_dict": saved["model_state_dict"], "loss": 175.0}, path)
    assert load(path).config.gain == 255
    torch.save(saved["model_state_dict"], path)
    with pytest.raises(ValueError, match="img_range=1"):
        load(path)
    assert load(path, img_range=1).config.gain == 1
    with pytest.raises(ValueError, match="img_range does not apply"):
        load(OPENSTL, img_range=255)


@pytest.mark.parametrize("case", ["official-unet", "official-direct", "official-ablated"])
def test_export_gives_back_the_authors_own_tensors(case, path):
    original = PARITY / case / "checkpoint.pth"
    options = export_authors(load(original), path)
    theirs, ours = (read_pickled(file)["model_state_dict"] for file in (original, path))
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in theirs.items()}
    assert all(torch.equal(x, theirs[name]) for name, x in ours.items() if "fuse" not in name)
    settings = json.loads((PARITY / case / "settings.json").read_text())["settings"]
    for name in settings.keys() - {"in_res", "n_channel", "downsample_scale"}:
        value = settings[name]
        assert (
            (f"--{name}" in options) == value if isinstance(value, bool) else f"--{name} {value} " in options
        )


def test_what_the_authors_code_lacks_is_not_exported(path):
    with pytest.raises(ValueError, match=r"can't build offset=0.0 with gain=1.0, enhancer_width=4"):
        export_authors(load(OPENSTL), path)
    assert not path.exists()


def test_tensors_saved_from_a_gpu(weights, path):
    torch.save({"model_state_dict": weights}, path)
    edit_pickle(path, b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:7")
    assert_loads_like(path)


def test_a_scheduler_that_drags_its_optimiser_along(weights, path):
    """PyTorch 1's OneCycleLR kept a bound method in its state."""
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 10)
    parameter.sum().backward()
    optimizer.step()
    schedule = {
        **scheduler.state_dict(),
        "anneal_func": scheduler.get_lr,
        "milestones": collections.Counter([3]),
    }
    saved = {"optimizer_state_dict": optimizer.state_dict(), "scheduler_state_dict": schedule}
    torch.save({"model_state_dict": weights, **saved}, path)
    assert_loads_like(path)


class AttributeDict(dict):
    pass


def test_lightning_hyper_parameters(path):
    settings = AttributeDict(
        test_mean=np.zeros((1, 1)), res_dir=Path("runs"), args=argparse.Namespace(lr=1e-3)
    )
    callbacks = {"BestCheckpointCallback": {"best_model_score": torch.tensor(0.1)}}
    torch.save({**read_pickled(OPENSTL), "hyper_parameters": settings, "callbacks": callbacks}, path)
    assert_loads_like(path, OPENSTL)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(weights, path, tmp_path, zipped):
    marker, allowed = tmp_path / "ran", torch.serialization.get_safe_globals()
    calls = [
        Calls(os.mkdir, str(marker)),
        Calls(exec, f"open({str(marker)!r}, 'w')"),
        Calls(Path.touch, marker),
    ]
    for call in calls:
        torch.save({"model_state_dict": weights, "loss": call}, path, _use_new_zipfile_serialization=zipped)
        try:
            assert_loads_like(path)
        except ValueError as error:
            assert "pickled code" in str(error) and "weights_only" not in str(error)
        assert not marker.exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_openstl_with_several_channels_is_refused(path):
    state = read_pickled(OPENSTL)["state_dict"]
    state |= {
        "model.enc.inconv.weight": torch.ones(4, 12, 3, 3),
        "model.dec.outc.weight": torch.ones(12, 4, 1, 1),
        "model.dec.outc.bias": torch.ones(12),
        "model.enhance.model.0.weight": torch.ones(4, 6, 3, 3),
        "model.enhance.outconv.weight": torch.ones(3, 4, 1, 1),
        "model.enhance.outconv.bias": torch.ones(3),
    }
    torch.save({"state_dict": state}, path)
    with pytest.raises(ValueError, match=r"OpenSTL MMVP with 3 channels.*scrambled"):
        load(path)


def without(part):
    return lambda weights: {name: x for name, x in weights.items() if part not in name}


def adding(name, x):
    return lambda weights: {**weights, name: x}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(".up."), "bilinear=True"),
        (without("predictor.bn"), "motion_use_bn=False"),
        (without("pre_downsample_block"), "downsample_scale"),
        (adding("encoder.pre_downsample_block.1.conv1.bias", torch.ones(1)), "downsample_scale"),
        (adding("encoder.pre_downsample_block.0.bn1.bias", torch.ones(1)), "use_bn=True"),
        (adding("encoder.inconv.weight", torch.ones(4, 1, 3, 3)), "shuffle_setting=False"),
        (adding("filter_block_proj.1.0.weight", torch.ones(9, 32, 3, 3)), "translate_factor"),
        (without("outc.conv.bias"), r"decoder\.head\.bias is missing"),
        (without("predictor.in_conv"), r"predictor\.stem\.weight is missing"),
        (adding("attention.weight", torch.ones(1)), r"'attention\.weight' is unexpected"),
        (adding("module.encoder.inconv.bias", torch.ones(4)), "two tensors"),
        (adding("encoder.inconv.bias", torch.ones(5)), r"has shape \(5,\), not \(4,\)"),
        (adding("encoder.inconv.weight", torch.ones(1).expand(10**6, 4, 3, 3)), "more values than it stores"),
        (adding("encoder.inconv.bias", torch.ones(4, device="meta")), "hold no data"),
        (lambda weights: {"fc.weight": torch.ones(1)}, r"not an MMVP.*'fc\.weight'"),
        (lambda weights: {"epoch": 3}, "no state dict"),
        (lambda weights: torch.nn.Linear(1, 1), "no state dict"),
    ],
)
def test_refusals_name_the_cause(weights, path, change, message):
    torch.save(change(weights), path)
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    "content", [b"<html>Sign in</html>", pickle.dumps([1]), AUTHORS.read_bytes()[:9999]], ids=len
)
def test_other_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"latest\.pth: it is damaged, is no checkpoint"):
        load(path)
