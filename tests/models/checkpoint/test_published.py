"""Checkpoints of the authors' code and of OpenSTL, in the forms that real files take."""

import argparse
import collections
import dataclasses
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fastvp.models.checkpoint.files import load, save
from fastvp.models.checkpoint.pickled import read_pickled
from fastvp.models.mmvp.config import MMVPConfig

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
