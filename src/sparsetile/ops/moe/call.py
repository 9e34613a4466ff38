"""What the back ends receive, after the arguments were checked."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
"""The quantised types, and the value that a row's largest magnitude becomes."""

SMALLEST_SCALE = 2.0**-126
"""A row whose scale would be subnormal counts as a zero row: its reciprocal could overflow."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
"""Saved layers hold a position in this table, so new entries go at its end."""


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
