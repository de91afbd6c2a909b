"""An MMVP as a checkpoint of the authors' code, with the options that make their main.py build it."""

import io
import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from fastvp.models.checkpoint import edits
from fastvp.models.checkpoint.image_range import IMAGE_RANGES
from fastvp.models.checkpoint.published import PREDICTOR_LAYERS
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.runtime.files import atomic_write

_THEIR_LAYERS = {ours: theirs for theirs, ours in PREDICTOR_LAYERS.items()}
_SCALES_IN_USE = {("f0", "f1"): "all", ("f1",): "3", (): "2"}


def _renames(config: MMVPConfig) -> list[tuple[str, Any]]:
    """From our names to theirs, applied in order."""
    time2 = "conv3d_2" if config.predictor == "unet" else "temporal_layer"
    is_flat = config.predictor == "direct" and config.out_frames == 1
    return [
        (r"\.blocks\.(\d)\.convs\.(\d)\.", lambda m: f".RDB{int(m[1]) + 1}.conv{int(m[2]) + 1}."),
        (r"^encoder\.stem\.", "encoder.inconv."),
        (r"^encoder\.rrdbs\.", "encoder.block_rrdb."),
        (r"^encoder\.downs\.0\.", "encoder.pre_downsample_block.0."),
        (r"^encoder\.downs\.1\.", "encoder.downsample_high."),
        (r"^encoder\.downs\.2\.", "encoder.downsample_low."),
        (
            r"^filters\.(\d)\.(\d)\.(conv|norm)\.",
            lambda m: f"filter_block_proj.{m[1]}.{3 * int(m[2]) + (m[3] == 'norm')}.",
        ),
        (r"^predictor\.stem\.", "predictor.in_conv."),
        (r"^predictor\.head\.", "predictor.out_conv."),
        (
            rf"^predictor\.({'|'.join(_THEIR_LAYERS)})\.(conv|norm)\.",
            lambda m: f"predictor.predictor.{'bn' if m[2] == 'norm' else 'conv'}{_THEIR_LAYERS[m[1]]}.",
        ),
        (r"^predictor\.time1\.conv\.", "predictor.predictor.conv3d_1.conv3d."),
        (r"^predictor\.time1\.norm\.", "predictor.predictor.conv3d_1.bn3d."),
        (r"^predictor\.time2\.conv\.", f"predictor.predictor.{time2}.{'0' if is_flat else 'conv3d'}."),
        (r"^predictor\.time2\.norm\.", f"predictor.predictor.{time2}.bn3d."),
        (r"^predictor\.translate\.conv\.", "predictor.predictor.conv_translate.0."),
        (r"^predictor\.translate\.norm\.", "predictor.predictor.bn_translate."),
        (r"^(decoder\.ups\.\d)\.conv\.", r"\1.conv.conv.0."),
        (r"^decoder\.ups\.0\.", "decoder.upsample_block_low2high."),
        (r"^decoder\.ups\.(\d)\.", lambda m: f"decoder.upsample_block.{int(m[1]) - 1}."),
        (r"^decoder\.rrdbs\.", "decoder.rrdb_block."),
        (r"^decoder\.head\.", "decoder.outc.conv."),
        (r"^enhancer\.stem\.", "enhancer.model.0."),
        (r"^enhancer\.rrdbs\.(\d+)\.", lambda m: f"enhancer.model.{int(m[1]) + 1}."),
        (r"^enhancer\.head\.", "enhancer.outconv.conv."),
    ]


def _unused_tensors(config: MMVPConfig) -> dict[str, Tensor]:
    """Zeros for the layers that their model holds and never calls, so that a strict load succeeds."""
    width = (config.filter_width or config.width) if config.filter_block else 2 * config.width
    with torch.device("meta"):
        layers: dict[str, nn.Module] = {
            "scale_fuser_1.up": nn.ConvTranspose2d(2 * width, width, 2, 2),
            "scale_fuser_1.conv.conv.0": nn.Conv2d(2 * width, width, 3, bias=False),
            "predictor.fuse_conv": nn.Conv2d(2 * config.motion_width, config.motion_width, 3, bias=False),
        }
        for index in (0, 3) if config.filter_block else ():
            layers[f"scale_fuser_2.{index}"] = nn.Conv2d(width, width, 3)
            layers[f"scale_fuser_2.{index + 1}"] = nn.BatchNorm2d(width)
    return {
        f"{prefix}.{name}": torch.zeros_like(x, device="cpu")
        for prefix, layer in layers.items()
        for name, x in layer.state_dict().items()
    }


def _options(config: MMVPConfig) -> dict[str, Any]:
    """The options of their main.py. A setting that it has no option for is a ValueError."""
    features = tuple(name for name in config.sources if name != "frames")
    ranges = [name for name, scaling in IMAGE_RANGES.items() if scaling == (config.offset, config.gain)]
    filter_width = (config.filter_block and config.filter_width) or config.width
    lacking = {
        f"sources={config.sources}": features not in _SCALES_IN_USE,
        f"offset={config.offset} with gain={config.gain}": not ranges,
        f"filter_width={filter_width}": config.width % filter_width != 0,
        f"enhancer_width={config.enhancer_width}": config.enhancer_width not in (None, config.width // 2),
    }
    if any(lacking.values()):
        raise ValueError(f"the authors' code can't build {', '.join(x for x in lacking if lacking[x])}")
    return {
        "img_range": ranges[0],
        "prev_len": config.in_frames,
        "fut_len": config.out_frames,
        "base_channel": config.width,
        "pred_base_channel": config.motion_width,
        "downsample_scale": " ".join(map(str, config.downsample)),
        "translate_factor": config.width // filter_width,
        "scale_in_use": _SCALES_IN_USE[features],
        "rrdb_encoder_num": config.encoder_blocks,
        "rrdb_decoder_num": config.decoder_blocks,
        "rrdb_enhance_num": config.enhancer_blocks,
        "filter_block": config.filter_block,
        "res_cat_img": "frames" in config.sources,
        "use_direct_predictor": config.predictor == "direct",
        "weight_only": True,
    }


def export_authors(model: nn.Module, path: str | os.PathLike[str]) -> str:
    """Write an MMVP as a .pth that the authors' `main.py --resume` opens.

    Args:
        model: An MMVP with the stock predictor.
        path: The file to write.

    Returns:
        The options that make their main.py build this model.
    """
    model = edits.unwrapped(model)
    if not isinstance(model, MMVP):
        raise ValueError(f"the authors' code has only the paper's MMVP, and this is a {type(model).__name__}")
    if fault := edits.why_not_saved(model) or (
        edits.replaced_predictor(model) is not None and "its predictor"
    ):
        raise ValueError(f"the authors' code would compute something else, because of an edit: {fault}")
    options, renames, tensors = _options(model.config), _renames(model.config), _unused_tensors(model.config)
    for name, x in edits.state_of(model).items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        tensors[name] = x.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    state = {f"module.{name}": x for name, x in tensors.items()}  # their model is inside DataParallel
    content = io.BytesIO()  # torch.save reports a full disk as a RuntimeError
    torch.save({"model_state_dict": state, "img_range": options["img_range"]}, content)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content.getbuffer())
    given = {name: value for name, value in options.items() if value is not False}
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in given.items())
