"""Telling a damaged file from the one that was written."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """The SHA-256, in hexadecimal, of `text` and of each tensor's name, dtype, shape and bytes, by name.

    Stored files depend on this definition, so it never changes.
    """
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        x = tensors[name].detach().cpu()
        digest.update(f"\n{name} {x.dtype} {list(x.shape)}\n".encode())
        if x.numel():
            values = (
                x.contiguous().view(-1).as_strided((x.numel(),), (1,))
            )  # a lone value may have any stride
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
