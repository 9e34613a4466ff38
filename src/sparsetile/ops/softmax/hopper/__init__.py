"""Softmax for the H100 and H200, in CUDA C++. docs/design/softmax.md explains the kernels."""

from sparsetile.ops.softmax.hopper.plans import plan

__all__ = ["plan"]
