"""Fused kernels for video prediction."""

from fastvp import nn, ops
from fastvp.models.checkpoint.files import load, save
from fastvp.models.mmvp.config import MMVPConfig
from fastvp.models.mmvp.model import MMVP
from fastvp.models.presets import create_model
from fastvp.models.siam.config import SIAMConfig
from fastvp.models.siam.model import SIAM
from fastvp.ops.core.dispatch import BackendError, backend
from fastvp.patching import PatchReport, patch, unpatch

__all__ = [
    "MMVP",
    "SIAM",
    "BackendError",
    "MMVPConfig",
    "PatchReport",
    "SIAMConfig",
    "backend",
    "create_model",
    "load",
    "nn",
    "ops",
    "patch",
    "save",
    "unpatch",
]
