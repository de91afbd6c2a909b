"""Tiny models, and the commands run in this process."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from fastvp.cli import app

#: The options that keep state of their own, or draw at random.
STATEFUL = ["--fast", "--crop=32x32", "--set=moving_crops=true", "--loss=log-mse+ssim", "--rollout=2"]
NARROW = {
    "mmvp-local": {},
    "mmvp": {"width": 4, "motion_width": 2, "encoder_blocks": 0, "decoder_blocks": 0, "enhancer_blocks": 0},
    "siam": {"width": 2, "translator_width": 2, "expansion": 4, "blocks": 1},
}


def fastvp(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def training(data, out, *extra, preset="mmvp-ucf", steps=6, device="cpu"):
    """The arguments of a short run. Options in `extra` replace the usual ones."""
    narrow = [f"--set=model.{name}={value}" for name, value in NARROW.get(preset, NARROW[preset[:4]]).items()]
    usual = {"--steps": steps, "--size": "32x32", "--batch-size": 2, "--device": device}
    common = [word for pair in usual.items() if pair[0] not in extra for word in pair]
    return [str(x) for x in ("train", preset, "--data", data, "--out", out, *common, *narrow, *extra)]


def train(*arguments, **options):
    fastvp(*training(*arguments, **options))


def torchrun(*arguments):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return [sys.executable, "-m", *launcher, "-m", "fastvp", *map(str, arguments)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(first, second):
    for name in ("resume.safetensors", "last.safetensors", "best.safetensors"):
        torch.testing.assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=0)


def before_each_step(monkeypatch, action):
    """Call `action(step, number, frames)` before each training step, counted from 1."""
    from fastvp.training.step import TrainStep

    real, calls = TrainStep.__call__, []

    def call(step, frames, *rest):
        calls.append(None)
        action(step, len(calls), frames)
        return real(step, frames, *rest)

    monkeypatch.setattr(TrainStep, "__call__", call)


def interrupt(monkeypatch, at):
    def stop(_, number, __):
        if number == at:
            raise InterruptedError

    before_each_step(monkeypatch, stop)


def evaluated(tmp_path, *arguments):
    fastvp("eval", *arguments, "--json", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text(), parse_constant=pytest.fail)


def damage(path, name):
    """Flip one bit of a tensor in a safetensors file."""
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + json.loads(content[8:start])[name]["data_offsets"][0]] ^= 1
    path.write_bytes(content)


class Tiny(torch.nn.Module):
    """A user's module, from two RGB frames to one, with dropout, tied weights and an infinite buffer."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.conv, self.dropout = torch.nn.Conv2d(6, 3, 3, padding=1), torch.nn.Dropout(dropout)
        self.tied = self.conv
        self.register_buffer("limit", torch.tensor(torch.inf))

    def forward(self, frames):
        return self.conv(self.dropout(frames.flatten(1, 2))).minimum(self.limit)[:, None]
