"""Softmax for the H100 and H200, in CUDA C++. docs/guides/softmax.md explains the kernels."""

from sparsetile.ops.softmax.hopper.configuration import unsupported
from sparsetile.ops.softmax.hopper.launch import run

__all__ = ["run", "unsupported"]
