"""Fused kernels for video prediction."""

from typing import TYPE_CHECKING, Any

from fastvp import nn, ops
from fastvp.models.checkpoint.files import load, save
from fastvp.models.local.config import LocalMMVPConfig
from fastvp.models.local.model import LocalMMVP
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import create_model, list_models
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.model import SIAM
from fastvp.ops.core.dispatch import BackendError, backend
from fastvp.ops.core.first_use import KernelWarning
from fastvp.patching import PatchReport, patch, unpatch

if TYPE_CHECKING:
    from fastvp.training.fit import fit as fit

__version__ = "0.2.0"

# `fit` is left out, so that `from fastvp import *` works without the `train` extra.
__all__ = [
    "MMVP",
    "SIAM",
    "BackendError",
    "KernelWarning",
    "LocalMMVP",
    "LocalMMVPConfig",
    "MMVPConfig",
    "PatchReport",
    "SIAMConfig",
    "backend",
    "create_model",
    "list_models",
    "load",
    "nn",
    "ops",
    "patch",
    "save",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    """Import `fit`, which needs the `train` extra, only when it is asked for."""
    if name == "fit":
        from fastvp.training.fit import fit

        return fit
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
