"""Smooth-quant for the H100 and H200, in CUDA C++."""

from sparsetile.ops.moe.hopper.launch import smoothquant, unsupported

__all__ = ["smoothquant", "unsupported"]
