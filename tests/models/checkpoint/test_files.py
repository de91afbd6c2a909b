"""Our own checkpoints."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fastvp.models.checkpoint.checksum import checksum
from fastvp.models.checkpoint.files import load, save
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import create_model
from fastvp.nn.predictor.module import MatrixPredictor
from fastvp.runtime.files import atomic_write

SAVED = Path(__file__).parents[2] / "checkpoints"


def mmvp(**settings):
    blocks = {"encoder_blocks": 1, "decoder_blocks": 0, "enhancer_blocks": 0}
    return create_model("mmvp-ucf", width=4, motion_width=2, downsample=(2, 2, 2), **blocks | settings)


def siam(**settings):
    return create_model(
        "siam-mnist", in_frames=2, width=8, translator_width=16, expansion=2, blocks=2, **settings
    )


def frames_for(model):
    return torch.rand(2, model.config.in_frames, model.config.channels, 16, 32)


def assert_same(loaded, model):
    assert type(loaded) is type(model) and loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastvp"])
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    del header["sha256"]
    change(header, tensors)
    header["sha256"] = checksum(tensors, json.dumps(header, sort_keys=True))
    save_file(tensors, path, {"fastvp": json.dumps(header)})


@pytest.mark.parametrize(
    "make",
    [
        mmvp,
        lambda: mmvp(
            predictor="direct", in_frames=3, out_frames=2, sources=("f0",), offset=0, recompute=True
        ),
        siam,
        lambda: siam(mixers=("temporal", "spatial"), parallel=True, out_frames=3),
    ],
)
def test_round_trip(make, path, device):
    model = make().to(device)
    frames = frames_for(model).to(device)
    model(frames)  # moves the running statistics
    save(model, path)
    loaded = load(str(path))
    assert model.training and not loaded.training
    assert all(p.requires_grad and p.is_cpu for p in loaded.parameters())
    assert_same(loaded, model)
    torch.testing.assert_close(loaded.to(device)(frames), model.eval()(frames))


@pytest.mark.parametrize("name", ["mmvp", "siam"])
def test_files_of_format_1_keep_their_meaning(name, no_tf32):
    """These files are never regenerated: a release that can't pass this needs a conversion."""
    expected = load_file(SAVED / "v1-outputs.safetensors")
    output = load(SAVED / f"v1-{name}.safetensors")(expected[f"{name}.frames"] / 255)
    torch.testing.assert_close(output, expected[f"{name}.output"], rtol=1e-4, atol=1e-4)


def test_a_file_of_format_2_keeps_its_meaning(no_tf32):
    """Never regenerated either: it also fixes the checksum's definition. It holds version 1's SIAM."""
    model = load(SAVED / "v2-siam.safetensors")
    assert model.training_size == (24, 40)
    assert_same(model, load(SAVED / "v1-siam.safetensors"))


def test_16_bit_weights_load_as_float32(path):
    model = mmvp().bfloat16()
    save(model, path)
    assert_same(load(path), model.float())


def test_the_random_state_is_left_alone(path):
    model, before = siam(), torch.get_rng_state()
    save(model, path)
    load(path)
    assert torch.equal(torch.get_rng_state(), before)


def test_wrappers_are_removed(path, tmp_path):
    model = mmvp()
    save(model, tmp_path / "plain")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        save(torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"), path)
    finally:
        torch.distributed.destroy_process_group()
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()
    model.predictor = torch.compile(model.predictor, backend="eager")
    save(nn.DataParallel(model), path)
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()


def test_a_run_folder_gives_best_then_last(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither best\.safetensors nor last"):
        load(tmp_path)
    for name in ("last", "best"):
        save(model := mmvp(), tmp_path / f"{name}.safetensors")
        assert_same(load(tmp_path), model)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = self.tied = nn.Parameter(torch.randn(()))

    def forward(self, logits, grid):
        return self.gain * logits[:, -1:]


@pytest.mark.parametrize("predictor", [Scaled, lambda: MatrixPredictor(3)])
def test_a_replaced_predictor_opens_with_a_new_instance(predictor, path):
    model = MMVP(mmvp().config, predictor())
    save(model, path)
    assert_same(load(path, predictor=predictor()), model)
    with pytest.raises(ValueError, match=r"replaced by a '\w+'.*predictor=\.\.\."):
        load(path)
    with pytest.raises(ValueError, match=r"predictor\.weight is missing"):
        load(path, predictor=nn.Linear(1, 1))


def test_what_could_not_be_loaded_is_not_saved(path):
    model = mmvp()
    model.decoder.head = nn.Conv2d(4, 12, 3, padding=1)
    with pytest.raises(ValueError, match=r"no longer matches.*decoder\.head\.weight has shape"):
        save(model, path)
    with pytest.raises(TypeError, match="MMVP or SIAM; got Linear"):
        save(nn.Linear(1, 1), path)
    assert not list(path.parent.iterdir())


HEAD = "decoder.head.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, t: h.update(format_version=3, model="new"), "format version 3.*upgrade fastvp"),
        (lambda h, t: h.update(model="new"), "newer fastvp.*'new'"),
        (lambda h, t: h["config"].update(colour=1), "newer fastvp.*colour"),
        (lambda h, t: h["config"].update(width=-1), "width must be"),
        (lambda h, t: h["config"].update(width=2**20), r"has shape .*, not \(.*\d{7}"),
        (lambda h, t: h["config"].update(width=10**30), "no model can be built"),
        (lambda h, t: h["config"].update(encoder_blocks=10**9), "encoder_blocks=1000000000"),
        (lambda h, t: t.pop(HEAD), f"{HEAD} is missing"),
        (lambda h, t: t.update(extra=torch.ones(1)), "'extra' is unexpected"),
        (lambda h, t: t.update({HEAD: t[HEAD].long()}), f"{HEAD} has dtype torch.int64"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(path, change, message):
    save(mmvp(), path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"can't load {path}: .*{message}"):
        load(path)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, kept):
    save(mmvp(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    save(model := mmvp(), path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space.*{path}"):
        save(mmvp(), path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(load(path), model)


def test_atomic_write_keeps_links_permissions_and_the_suffix(tmp_path):
    real, link = tmp_path / "new folder" / "real.txt", tmp_path / "link.txt"
    link.symlink_to(real)
    with atomic_write(link) as temporary:
        temporary.write_text("one")
        assert temporary.suffix == ".txt" and not real.exists()
    real.chmod(0o640)
    with atomic_write(link) as temporary:
        temporary.write_text("two")
        assert real.read_text() == "one"
    assert link.is_symlink() and real.read_text() == "two" and real.stat().st_mode & 0o777 == 0o640
    with pytest.raises(IsADirectoryError, match="new folder"), atomic_write(real.parent):
        pass
