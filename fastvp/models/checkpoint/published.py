"""MMVP checkpoints of the authors' code and of OpenSTL: their names for our tensors, and their settings."""

import re
from typing import Any

import torch
from torch import Tensor

from fastvp.models.mmvp.config import MMVPConfig

AUTHORS, OPENSTL = "the authors' code", "OpenSTL"
_UNUSED = re.compile(r"(hid\.)?(scale_fuser_[12]|predictor\.fuse_conv)\.")  # saved, but never called
PREDICTOR_LAYERS = {
    "_pre_1": "pre1",
    "_pre_2": "pre2",
    "1_1": "down1",
    "2_1": "down2",
    "3_1": "up1",
    "4_1": "up2",
}
#: Applied in order. The first five turn OpenSTL's names into the authors'.
_RENAMES: list[tuple[str, Any]] = [
    (r"^(enc|dec)\.", r"\1oder."),
    (r"^enhance\.", "enhancer."),
    (r"^filter\.filter_block\.", "filter_block_proj."),
    (r"^hid\.predictor\.conv1\.", "predictor.in_conv."),
    (r"^hid\.", ""),
    (r"\.RDB(\d)\.conv(\d)\.", lambda m: f".blocks.{int(m[1]) - 1}.convs.{int(m[2]) - 1}."),
    (r"^encoder\.inconv\.", "encoder.stem."),
    (r"^encoder\.block_rrdb\.", "encoder.rrdbs."),
    (r"^encoder\.pre_downsample_block\.0\.", "encoder.downs.0."),
    (r"^encoder\.downsample_high\.", "encoder.downs.1."),
    (r"^encoder\.downsample_low\.", "encoder.downs.2."),
    (
        r"^filter_block_proj\.(\d)\.([013467])\.",
        lambda m: f"filters.{m[1]}.{int(m[2]) // 3}.{'norm' if int(m[2]) % 3 else 'conv'}.",
    ),
    (r"^predictor\.in_conv\.", "predictor.stem."),
    (r"^predictor\.out_conv\.", "predictor.head."),
    (r"^predictor\.predictor\.", "predictor."),
    (
        rf"^predictor\.(conv|bn)({'|'.join(PREDICTOR_LAYERS)})\.",
        lambda m: f"predictor.{PREDICTOR_LAYERS[m[2]]}.{'norm' if m[1] == 'bn' else 'conv'}.",
    ),
    (r"^predictor\.conv3d_([12])\.", r"predictor.time\1."),
    (r"^predictor\.temporal_layer\.", "predictor.time2."),
    (r"^(predictor\.time\d)\.(conv3d|0)\.", r"\1.conv."),
    (r"^(predictor\.time\d)\.bn3d\.", r"\1.norm."),
    (r"^predictor\.conv_translate\.0\.", "predictor.translate.conv."),
    (r"^predictor\.bn_translate\.", "predictor.translate.norm."),
    (r"^decoder\.upsample_block_low2high\.", "decoder.ups.0."),
    (r"^decoder\.upsample_block\.(\d)\.", lambda m: f"decoder.ups.{int(m[1]) + 1}."),
    (r"\.conv\.conv\.0\.", ".conv."),
    (r"^decoder\.rrdb_block\.", "decoder.rrdbs."),
    (r"^(decoder|enhancer)\.(outc|outconv)\.(conv\.)?", r"\1.head."),
    (r"^enhancer\.model\.0\.", "enhancer.stem."),
    (r"^enhancer\.model\.(\d+)\.", lambda m: f"enhancer.rrdbs.{int(m[1]) - 1}."),
]


def rename(name: str) -> str | None:
    """Our name for a published tensor that has no wrapper's prefix, or None if the published model never uses it."""
    if _UNUSED.match(name):
        return None
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def source_of(weights: dict[str, Tensor]) -> str | None:
    """`AUTHORS` or `OPENSTL`, by the names of the weights, or None for any other model."""
    return (
        OPENSTL if "enc.inconv.weight" in weights else AUTHORS if "encoder.inconv.weight" in weights else None
    )


def _shape(tensors: dict[str, Tensor], layer: str) -> torch.Size:
    weight = tensors.get(f"{layer}.weight")
    if weight is None or weight.dim() != 4 or not weight.numel():
        raise ValueError(f"the convolution {layer}.weight is missing or has the wrong shape")
    return weight.shape


def _lacking(tensors: dict[str, Tensor]) -> str | None:
    """A setting of the published code that this checkpoint has and `MMVPConfig` doesn't."""

    def has(part: str) -> bool:
        return any(part in name for name in tensors)

    if has("encoder.pre_downsample_block.") or (has("encoder.downs.1.") and not has("encoder.downs.0.")):
        return "a downsample_scale of other than three factors"
    if has("encoder.downs.0.bn1."):
        return "use_bn=True"
    if has("decoder.ups.0.conv.") and not has(".up."):
        return "bilinear=True"
    if has("predictor.pre1.conv.") and not has("predictor.pre1.norm."):
        return "motion_use_bn=False"
    if _shape(tensors, "encoder.stem")[1] == _shape(tensors, "enhancer.head")[0]:
        return "shuffle_setting=False"
    if (
        has("filters.")
        and _shape(tensors, "filters.1.0.conv")[0] == 2 * _shape(tensors, "filters.0.0.conv")[0] + 1
    ):
        return "a translate_factor that does not divide base_channel"
    return None


def _infer(tensors: dict[str, Tensor], offset: float) -> MMVPConfig:
    def count(part: str) -> int:
        return len({name.split(".")[2] for name in tensors if name.startswith(f"{part}.rrdbs.")})

    width, channels = _shape(tensors, "encoder.stem")[0], _shape(tensors, "enhancer.head")[0]
    motion_width = _shape(tensors, "predictor.stem")[0]
    enhancer_width, enhancer_inputs, *_ = _shape(tensors, "enhancer.stem")
    filter_block = any(name.startswith("filters.") for name in tensors)
    filter_width = _shape(tensors, "filters.0.0.conv")[0] if filter_block else width
    in_frames, out_frames, predictor = 4, 1, "unet"
    if any(name.startswith("predictor.translate.") for name in tensors):
        outputs, inputs, *_ = _shape(tensors, "predictor.translate.conv")
        in_frames, out_frames, predictor = inputs // motion_width + 1, outputs // motion_width, "direct"
    sources = ["frames"] if enhancer_inputs == 2 * channels else []
    for k in (0, 1):
        outputs, inputs, *_ = _shape(tensors, f"decoder.ups.{2 - k}.conv")
        sources += [f"f{k}"] if inputs == 2 * outputs else []
    s0, s1, s2 = (_shape(tensors, f"decoder.ups.{k}.up")[2] for k in (2, 1, 0))
    return MMVPConfig(
        channels=channels,
        in_frames=in_frames,
        out_frames=out_frames,
        width=width,
        motion_width=motion_width,
        downsample=(s0, s1, s2),
        predictor=predictor,
        filter_block=filter_block,
        filter_width=None if filter_width == width else filter_width,
        enhancer_width=None if enhancer_width == width // 2 else enhancer_width,
        sources=tuple(sources),
        encoder_blocks=count("encoder"),
        decoder_blocks=count("decoder"),
        enhancer_blocks=count("enhancer"),
        offset=offset,
    )


def convert(weights: dict[str, Tensor]) -> tuple[MMVPConfig, dict[str, Tensor]]:
    """The settings and the renamed tensors of a published MMVP. The authors' get their default image range."""
    openstl = source_of(weights) == OPENSTL
    tensors: dict[str, Tensor] = {}
    for name, x in weights.items():
        if (ours := rename(name)) in tensors:
            raise ValueError(f"it holds two tensors for {ours}")
        if ours is not None:
            tensors[ours] = x
    if setting := _lacking(tensors):
        raise ValueError(f"it was trained with {setting}, which fastvp's MMVP does not have")
    config = _infer(tensors, offset=0.0 if openstl else 0.5)
    if openstl and config.channels > 1:
        raise ValueError(
            f"it is an OpenSTL MMVP with {config.channels} channels. OpenSTL reshapes a channels-last output as "
            "if it were channels-first, so these weights were trained on scrambled frames and must be retrained"
        )
    return config, tensors
