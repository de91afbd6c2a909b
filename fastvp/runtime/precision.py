"""Choosing the dtype that a model computes in."""

import torch

from fastvp.runtime.torch_private import cpu_multiplies_bfloat16

PRECISIONS = ("auto", "float32", "bfloat16")


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it: a GPU from Ampere on, or AVX-512 BF16 or AMX."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and cpu_multiplies_bfloat16()


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in.

    Args:
        precision: one of `PRECISIONS`. "auto" is bfloat16 where `multiplies_bfloat16`, and float32 elsewhere.
        device: where the model runs.
    """
    precision = precision.lower()
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}")
    if precision == "auto":
        return torch.bfloat16 if multiplies_bfloat16(device) else torch.float32
    return getattr(torch, precision)


def dtype_name(dtype: torch.dtype) -> str:
    """The dtype's name in `PRECISIONS`."""
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast to `dtype`, or none for float32. CUDA graphs can't use the cache of cast weights."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


@torch.compiler.assume_constant_result
def uses_tf32() -> bool:
    """Whether PyTorch's flags let a float32 convolution round its inputs to TF32."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
