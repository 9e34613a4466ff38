"""Sparse and 8-bit attention for diffusers' image and video transformers. docs/guides/diffusers.md is the manual."""

from sparsetile.integrations.diffusers.api import SparseAttention, dense_attention, sparse_attention
from sparsetile.integrations.diffusers.calibration import calibrate
from sparsetile.integrations.diffusers.settings import DiffusionSettings

__all__ = ["DiffusionSettings", "SparseAttention", "calibrate", "dense_attention", "sparse_attention"]
