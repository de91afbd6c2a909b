"""Choosing the dtype that a model computes in."""

import torch

PRECISIONS = ("auto", "float32", "bfloat16")


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in. "auto" is bfloat16 on a GPU that has it, and float32 elsewhere."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    if precision == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native else torch.float32
    return getattr(torch, precision)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to `dtype`, or none for float32. CUDA graphs can't use the cache of cast weights."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


@torch.compiler.assume_constant_result
def uses_tf32() -> bool:
    """Whether PyTorch's flags let a float32 convolution round its inputs to TF32."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
