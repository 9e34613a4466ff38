"""One product with a 2:4 matrix, as the back ends see it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """`activation(alpha * x_scale * weight_scale * (x @ weight.T) + bias + beta * c)`.

    The fields are the registered operator's arguments, in order.
    """

    x: Tensor  # (tokens, columns), any strides. If its type is not the weight's, the operator quantises it.
    bias: Tensor | None  # (rows,)
    c: Tensor | None  # like the result
    packed: Tensor
    x_scale: Tensor | None  # fp32 (tokens,), any stride
    weight_scale: Tensor | None  # fp32 (rows,), any stride
    rows: int
    dtype: torch.dtype  # the weight's
    out_dtype: torch.dtype
    activation: str = ""  # or a key of ACTIVATIONS
    alpha: float = 1.0
    beta: float = 0.0
    fast_accum: bool = True
    transposed: bool = False  # The result is (rows, tokens), and otherwise (tokens, rows).
    backend: str = ""

    def new_out(self) -> Tensor:
        tokens = self.x.shape[0]
        return self.x.new_empty((self.rows, tokens) if self.transposed else (tokens, self.rows), dtype=self.out_dtype)


TENSOR_FIELDS = Call._fields.index("rows")
"""This many of the fields, the first ones, hold tensors."""
