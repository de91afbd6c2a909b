"""Models from other packages, with random weights, for `fastvp.patch` to speed up. None of them is a dependency."""

from importlib.util import find_spec

import torch
from torch import nn

from fastvp.bench.case import Case, Workload
from fastvp.patching import patch

#: From depthwise through and through to one that `patch` leaves alone.
TIMM_MODELS = {
    "convnext": "convnext_tiny",
    "efficientnet": "efficientnet_b0",
    "mobilenet": "mobilenetv3_large_100",
    "resnet": "resnet18",
}


def _patched(model: nn.Module, shape: tuple[int, ...]) -> Workload:
    return Workload(model, [torch.rand(shape)], (1,), frames=True, prepare=patch)


def spandrel_esrgan(shape: tuple[int, ...], blocks: int = 23) -> Workload:
    """The 4x ESRGAN: 64 channels that grow by 32."""
    from spandrel.architectures.ESRGAN import ESRGAN

    return _patched(ESRGAN(num_blocks=blocks), shape)


def monai_mednext(shape: tuple[int, ...], kernel: int = 5) -> Workload:
    """MedNeXt-S, which segments volumes."""
    from monai.networks.nets.mednext import create_mednext

    return _patched(create_mednext("S", in_channels=shape[1], kernel_size=kernel), shape)


def timm_model(name: str, shape: tuple[int, ...]) -> Workload:
    import timm

    return _patched(timm.create_model(name, pretrained=False), shape)


def installed(gpu: bool) -> list[Case]:
    """The cases whose packages are installed."""
    image, volume, batch = (256, 96, 64) if gpu else (64, 32, 4)
    esrgan = dict(shape=(1, 3, image, image))
    cases = {
        "spandrel": [Case("host/esrgan", spandrel_esrgan, esrgan, "forward", layout="channels-last")],
        "monai": [Case("host/mednext", monai_mednext, dict(shape=(1, 1, *[volume] * 3), kernel=5), "step")],
        "timm": [
            Case(
                f"host/{short}",
                timm_model,
                dict(name=name, shape=(batch, 3, 224, 224)),
                "step",
                layout="channels-last",
            )
            for short, name in TIMM_MODELS.items()
        ],
    }
    return [case for package, found in cases.items() if find_spec(package) for case in found]
