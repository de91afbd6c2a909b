import csv
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("tensorboard")

import fastvp
from fastvp.data import open_dataset
from tests.training.support import NARROW, Tiny, assert_same_run, interrupt

BRIEF = {"steps": 6, "batch_size": 2, "device": "cpu"}


class Noisy(torch.utils.data.Dataset):
    """Pairs that draw from every global generator."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        clip = (torch.rand(3, 3, 8, 8) + random.random() + np.random.rand()) / 3
        return clip[:2], clip[2:].numpy()


def test_a_random_module_on_a_random_dataset_resumes_to_the_same_bits(tmp_path, monkeypatch):
    settings = BRIEF | {"val_data": Noisy(), "fast": True, "val_every": 2, "resume": True}
    whole, broken = Tiny(), Tiny()
    broken.load_state_dict(whole.state_dict())
    before = torch.get_rng_state(), random.getstate()
    status = fastvp.fit(whole, Noisy(), out=tmp_path / "whole", **settings)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        interrupt(patch, at=4)
        fastvp.fit(broken, Noisy(), out=tmp_path / "broken", **settings)
    resumed = fastvp.fit(Tiny(), Noisy(), out=tmp_path / "broken", workers=1, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert resumed.psnr == status.psnr > 0
    torch.testing.assert_close(load_file(tmp_path / "whole" / "last.safetensors"), dict(whole.state_dict()))
    with (tmp_path / "broken" / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], bool(row["psnr"])) for row in rows] == [(str(n), n % 2 == 0) for n in range(1, 7)]
    assert float(rows[-1]["psnr"]) == pytest.approx(status.psnr)


def test_it_is_the_command(footage, run, tmp_path):
    torch.manual_seed(0)
    model = fastvp.create_model("mmvp-ucf", **NARROW["mmvp"])
    fastvp.fit(model, footage, out=tmp_path, size=(32, 32), **BRIEF)
    assert_same_run(tmp_path, run)
    assert fastvp.load(tmp_path / "best.safetensors").training_size == (32, 32)


def test_a_subclass_trains_and_is_never_taken_for_the_stock_model(footage, tmp_path):
    class Residual(fastvp.SIAM):
        def predict(self, frames):
            return super().predict(frames) + frames[:, -1:]

    config = fastvp.create_model("siam-human", **NARROW["siam"]).config
    trained, again, settings = Residual(config), Residual(config), BRIEF | {"size": "native", "steps": 2}
    fastvp.fit(trained, footage, out=tmp_path / "a", **settings)
    with pytest.raises(ValueError, match=r"Residual.*load_state_dict"):
        fastvp.load(tmp_path / "a")
    with pytest.raises(ValueError, match="it trains a Residual"):
        fastvp.fit("siam-human", footage, out=tmp_path / "a", resume=True)
    fastvp.fit(again, footage, out=tmp_path / "b", init=tmp_path / "a", lr=0, **settings)
    torch.testing.assert_close(list(again.parameters()), list(trained.parameters()))


def test_an_edited_model_is_not_resumed_as_the_stock_one(footage, tmp_path):
    model = fastvp.create_model("siam-human", **NARROW["siam"])
    model.encoder[0].register_forward_hook(lambda _, __, output: 2 * output)
    fastvp.fit(model, footage, out=tmp_path, **BRIEF | {"size": 16, "steps": 1})
    with pytest.raises(ValueError, match="it trains a modified SIAM"):
        fastvp.fit("siam-human", footage, out=tmp_path, resume=True)


def test_a_custom_predictor_comes_back(footage, tmp_path):
    class Repeat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(()))

        def forward(self, logits, grid):
            return self.gain * logits[:, -1:]

    config, settings = fastvp.MMVPConfig(**NARROW["mmvp"]), BRIEF | {"size": 32, "steps": 1}
    trained, again = fastvp.MMVP(config, Repeat()), fastvp.MMVP(config, Repeat())
    fastvp.fit(trained, footage, out=tmp_path / "a", **settings)
    fastvp.fit(again, footage, out=tmp_path / "b", init=tmp_path / "a", lr=0, **settings)
    assert fastvp.load(tmp_path / "b", predictor=Repeat()).predictor.gain == trained.predictor.gain != 1


def test_our_clips_a_rollout_and_a_loss_function(footage, tmp_path):
    clips, shapes = open_dataset(footage, in_frames=2, out_frames=3, channels=3).train, set()

    def loss(predicted, targets):
        shapes.add(predicted.shape)
        return (predicted - targets).abs().mean()

    status = fastvp.fit(Tiny(), clips, out=tmp_path, in_frames=2, crop=8, loss=loss, **BRIEF)
    assert shapes == {(2, 3, 3, 8, 8)} and status.psnr is None
    with pytest.raises(ValueError, match="loss is a function"):
        fastvp.fit(Tiny(), clips, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (torch.rand(4, 3, 3, 8, 8), {}, "in_frames=N"),
        (torch.rand(4, 2, 3, 8, 8), {"in_frames": 2}, r"needs 2 \+ 1 frames"),
        (torch.rand(4, 3, 8, 8), {"in_frames": 2}, r"must be a clip \(T, C, H, W\)"),
        (torch.ones(4, 3, 3, 8, 8, dtype=torch.int32), {"in_frames": 2}, "floats, or uint8"),
        ([torch.rand(3, 3, 8, 8), torch.rand(3, 3, 8, 9)], {"in_frames": 2}, "must be alike"),
        ([], {}, "is empty"),
        (Noisy(), {"size": 16}, "apply to a path"),
        (Noisy(), {"split": "time"}, "apply to a path"),
        (Noisy(), {"bach_size": 1}, "did you mean batch_size"),
        (Noisy(), {"in_frames": 1}, r"gives 2 \+ 1 frames"),
    ],
)
def test_faults_are_named(tmp_path, data, settings, message):
    with pytest.raises(ValueError, match=message):
        fastvp.fit(Tiny(), data, out=tmp_path, **BRIEF, **settings)
