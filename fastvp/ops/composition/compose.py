"""Composition: moving observed frames to the future along their motion matrices."""

from torch import Tensor

from fastvp.ops.composition import chain, reference
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.motion.motion_matrices import check_frames, too_small


def _slower(implementation: str, sources: Tensor, past: Tensor, future: Tensor) -> str | None:
    batch, frames, channels = sources.shape[:3]
    _, ahead, patches, _ = future.shape
    # Multiplications for each patch: by the reference, and by the chain, whose copy of a source costs about 16.
    # Each future frame also costs the reference about 2^20 multiplications' worth of calls.
    multiplied_out = ahead * frames * patches * (patches + channels)
    chained = ((frames - 1 + ahead) * patches + 16 * frames) * channels
    return too_small(sources, batch * patches * (multiplied_out - chained) + ahead * 2**20, 2**23)


_OP = Op("compose", chain.CHAIN, _slower)


def compose(sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
    """Predict frames as weighted means of the observed frames' patches, moved along their motion matrices.

    Each matrix has N = h w rows for the earlier frame and as many columns for the later one, and goes through
    one softmax over all its entries.

    Args:
        sources: (B, T, C, h, w).
        past: Logits (B, T - 1, N, N), from each observed frame to the next.
        future: Logits (B, T', N, N), from the last observed frame to each future one.

    Returns:
        (B, T', C, h, w). On the fast paths its channels are innermost in memory if those of `sources` are.

    Example:
        >>> sources = torch.randn(1, 4, 16, 6, 6)
        >>> past = fastvp.ops.motion_matrices(sources)
        >>> frames = fastvp.ops.compose(sources, past, past[:, -1:])
    """
    check_frames("sources", sources)
    batch, frames, _, height, width = sources.shape
    patches = height * width
    for name, logits, count in ("past", past, frames - 1), ("future", future, "T'"):
        check_tensor(name, logits, (batch, count, patches, patches), sources)
        check_dtype(name, logits, sources)
    dtype = compute_dtype(sources)
    sources = sources.to(dtype)
    implementation = _OP.choose(sources, past, future)
    if implementation == "reference":
        return reference.compose(sources, past, future)
    rows = sources.flatten(3).mT.to(chain.step_dtype(sources, implementation))
    out = chain.compose(rows, past, future, implementation)[0]
    return out.to(dtype).mT.unflatten(3, (height, width))
