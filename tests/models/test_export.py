import os
import sys

import pytest
import torch

import fastvp
from fastvp import cli
from fastvp.models.export import onnx

MMVP = dict(width=4, motion_width=2, encoder_blocks=0, decoder_blocks=0, enhancer_blocks=0)
MODELS = {
    "unet": ("mmvp-ucf", MMVP),
    "direct": ("mmvp-kth", dict(MMVP, in_frames=3, out_frames=2, filter_block=False, sources=())),
    "siam": ("siam-taxibj", dict(width=8, translator_width=8, blocks=1, in_frames=2)),
}
SLOW = pytest.mark.skipif(not os.environ.get("FASTVP_SLOW_TESTS"), reason="set FASTVP_SLOW_TESTS=1")


def make(name):
    return fastvp.create_model(MODELS[name][0], **MODELS[name][1]).eval()


def export(*arguments):
    cli.app(["export", *map(str, arguments)], standalone_mode=False)


def test_torch_export_takes_the_reference():
    model = make("direct")
    example, frames = torch.rand(2, 2, 3, 1, 27, 38)
    program = torch.export.export(model, (example,))
    assert "fastvp" not in program.graph_module.code
    torch.testing.assert_close(program.module()(frames), model(frames))


@pytest.mark.parametrize(
    ("name", "frames"),
    [("unet", 1), ("siam", 1), pytest.param("direct", 2, marks=SLOW), pytest.param("siam", 3, marks=SLOW)],
)
def test_onnx_takes_any_batch_height_and_width(name, frames, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    fastvp.save(model := make(name), tmp_path / "model.safetensors")
    export(tmp_path, "--to", "onnx", "--out", tmp_path / "model.onnx", "--frames", frames)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    session = runtime.InferenceSession(str(tmp_path / "model.onnx"))
    for batch, *size in (1, 64, 64), (3, 59, 101):
        clips = torch.rand(batch, model.config.in_frames, model.config.channels, *size)
        (output,) = session.run(["predicted"], {"frames": clips.numpy()})
        torch.testing.assert_close(torch.from_numpy(output), model(clips, frames))


def test_a_graph_that_computes_something_else_is_refused():
    class Session:
        def run(self, _, inputs):
            return [inputs["frames"][:, :1]]

    with torch.no_grad(), pytest.raises(ValueError, match="the ONNX graph is off by"):
        onnx._worst_error(Session(), onnx._WithHorizon(make("unet"), None))


def test_the_command_converts_both_ways_and_spares_its_input(tmp_path, capsys):
    ours, theirs, back = (tmp_path / name for name in ("model.safetensors", "model.pth", "back.safetensors"))
    fastvp.save(model := make("direct"), ours)
    export(ours, "--to", "authors", "--out", theirs)
    assert "--prev_len 3 --fut_len 2" in capsys.readouterr().out
    export(theirs, "--to", "fastvp", "--out", back)
    torch.testing.assert_close(fastvp.load(back).state_dict(), model.state_dict(), rtol=0, atol=0)
    for arguments, message in [
        (("--to", "authors", "--out", ours), "the checkpoint itself"),
        (("--to", "tflite", "--out", back), "--to must be one of"),
        (("--to", "onnx", "--out", back, "--frames", 10**6), "--frames is at most 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(tmp_path, *arguments)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    fastvp.save(make("siam"), tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(
        sys, "argv", ["fastvp", "export", str(tmp_path), "--to=onnx", f"--out={tmp_path}/a.onnx"]
    )
    with pytest.raises(SystemExit, match=r"needs onnxruntime.*\.\[export\]"):
        cli.main()
