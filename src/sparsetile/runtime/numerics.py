"""The activations that kernels can fuse, and the 8-bit types that they quantise to."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
"""A saved `QuantizedExperts` holds a position in this table, so new entries go at its end."""

LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
"""The quantised types, and the value that a row's largest magnitude becomes."""

ACTIVATION_CODES = {None: 0, "relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}
"""`Activation` in include/activation.cuh."""
