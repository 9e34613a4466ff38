"""Scaled and masked softmax over the last dimension, and its gradient."""

from sparsetile.ops.softmax.api import softmax, softmax_backward

__all__ = ["softmax", "softmax_backward"]
