"""What the back ends receive, after the arguments were checked."""

from typing import NamedTuple

from torch import Tensor

SMALLEST_SCALE = 2.0**-126
"""A row whose scale would be subnormal counts as a zero row: its reciprocal could overflow."""


class QuantCall(NamedTuple):
    """A back end gets at least one output value, adjacent columns in x and q, and the other tensors contiguous."""

    x: Tensor  # (tokens, hidden)
    smooth: Tensor  # (experts, hidden)
    ids: Tensor  # (tokens, topk)
    q: Tensor  # (topk * tokens, hidden), written
    scales: Tensor  # (topk * tokens,), written
    backend: str  # the forced one, or ""


class Projection(NamedTuple):
    """Every expert's matrix. In floats it is `weight * scale[..., None] * smooth[:, None]`."""

    weight: Tensor  # (experts, outputs, inputs)
    scale: Tensor  # (experts, outputs)
    smooth: Tensor  # (experts, inputs)


class ExpertsCall(NamedTuple):
    """A back end gets at least one slot."""

    x: Tensor  # (tokens, hidden)
    ids: Tensor  # (tokens, topk)
    weights: Tensor  # (tokens, topk)
    gate_up: Projection  # the gate's outputs come first
    down: Projection
    activation: str
    backend: str
