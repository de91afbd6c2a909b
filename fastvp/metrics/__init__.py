"""Scores of predicted frames, computed on their own device."""

from fastvp.metrics.frames import psnr, ssim
from fastvp.metrics.losses import Loss
from fastvp.metrics.scorer import CONVENTIONS, Field, Scorer
from fastvp.metrics.tables import format_comparison, format_scores

__all__ = ["CONVENTIONS", "Field", "Loss", "Scorer", "format_comparison", "format_scores", "psnr", "ssim"]
