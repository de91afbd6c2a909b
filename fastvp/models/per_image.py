"""When a network may be given its images a few at a time."""

from torch import nn

from fastvp.nn.dense import RRDB, DenseBlock
from fastvp.nn.fusion import fusion_enabled, is_unobserved, own_class

_PER_IMAGE = (
    *(nn.Conv2d, nn.ConvTranspose2d, nn.GroupNorm, nn.Identity, nn.Sequential, nn.ModuleList),
    *(DenseBlock, RRDB),
)
_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def is_per_image(network: nn.Module, *own: type) -> bool:
    """Whether every layer is known to treat each image alone, and the backend allows making use of that.

    Args:
        network: A module over images (B, C, H, W).
        own: The model's own classes that only pass images among their children.
    """
    for layer in network.modules():
        kind = own_class(layer)
        frozen_norm = kind in _BATCH_NORMS and not layer.training and layer.running_mean is not None
        if not (frozen_norm or kind in _PER_IMAGE or kind in own) or "forward" in layer.__dict__:
            return False
    return fusion_enabled()


def is_unwatched(network: nn.Module) -> bool:
    """Whether no hook would notice if the network's batch came in pieces."""
    return all(is_unobserved(layer) for layer in network.modules())
