"""Composition: moving observed frames to the future along their motion matrices."""

from torch import Tensor

from fastvp.ops.composition import chain, reference
from fastvp.ops.core.checks import check_dtype, check_tensor, compute_dtype
from fastvp.ops.core.dispatch import Op
from fastvp.ops.motion.motion_matrices import check_frames, too_small


def _slower(implementation: str, sources: Tensor, past: Tensor, future: Tensor) -> str | None:
    batch, frames, channels = sources.shape[:3]
    _, ahead, patches, _ = future.shape
    # In multiplications a patch. The chain's passes over the sources, and the reference's calls, count too.
    multiplied_out = ahead * frames * patches * (patches + channels)
    chained = ((frames - 1 + ahead) * patches + 16 * frames) * channels
    return too_small(sources, batch * patches * (multiplied_out - chained) + ahead * 2**20, 2**23)


_OP = Op("compose", chain.CHAIN, _slower)


def compose(sources: Tensor, past: Tensor, future: Tensor) -> Tensor:
    """Predict frames (B, T', C, h, w) as weighted means of the patches of `sources` (B, T, C, h, w).

    `past` (B, T-1, N, N) and `future` (B, T', N, N) are logits, with N = h w and the earlier frame along the
    rows. Each matrix goes through one softmax over all its entries. On the fast paths the result has its
    channels innermost if `sources` has.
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
    rows = sources.flatten(3).mT.to(chain.step_dtype(dtype, implementation))
    out = chain.compose(rows, past, future, implementation)[0]
    return out.to(dtype).mT.unflatten(3, (height, width))
