"""Attention for the H100 and H200, in CUDA C++. docs/design/hopper-kernels.md explains the kernels."""

from sparsetile.ops.attention.hopper.cache import forward as forward_with_cache
from sparsetile.ops.attention.hopper.plans import backward, forward

__all__ = ["backward", "forward", "forward_with_cache"]
