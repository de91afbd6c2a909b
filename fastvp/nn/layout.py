"""How a model's images lie in memory: channels-last for the fused ops, and PyTorch's default for the reference."""

from torch import Tensor
from torch.nn import functional as F

from fastvp.ops.core.dispatch import reference_only


def arrange_images(x: Tensor) -> Tensor:
    """Images (B, C, H, W) in the layout that the selected backend works in."""
    return x if reference_only() else x.movedim(1, -1).contiguous().movedim(-1, 1)


def _by_pytorch(x: Tensor) -> bool:
    """PyTorch's shuffles give up channels-last on a GPU, and leave an empty batch in its old shape."""
    return reference_only() and x.shape[0] != 0


def unshuffle_pixels(x: Tensor) -> Tensor:
    """`F.pixel_unshuffle(x, 2)`, in the layout of `arrange_images`."""
    if _by_pytorch(x):
        return F.pixel_unshuffle(x, 2)
    return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 1, 3, 5).flatten(3).movedim(3, 1)


def shuffle_pixels(x: Tensor) -> Tensor:
    """`F.pixel_shuffle(x, 2)`, in the layout of `arrange_images`."""
    if _by_pytorch(x):
        return F.pixel_shuffle(x, 2)
    return x.unflatten(1, (-1, 2, 2)).permute(0, 4, 2, 5, 3, 1).flatten(3, 4).flatten(1, 2).movedim(3, 1)
