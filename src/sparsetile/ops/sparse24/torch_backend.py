"""The product in plain PyTorch. It expands a few rows of the weight at a time, so it saves memory but no arithmetic."""

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import layout
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.groups import slabs
from sparsetile.runtime.numerics import ACTIVATIONS


def unsupported(call: Call) -> str | None:
    return None


def _finish(call: Call, sums: Tensor, rows: slice) -> Tensor:
    exact = call.out_dtype == torch.int32
    number = int if exact else float
    result = sums.to(torch.int64 if exact else torch.float32) * number(call.alpha)
    if call.weight_scale is not None:
        result *= call.weight_scale[rows]
    if call.x_scale is not None:
        result *= call.x_scale[:, None]
    if call.bias is not None:
        result += call.bias[rows]
    if call.c is not None:
        result += (call.c.T if call.transposed else call.c)[:, rows].to(result.dtype) * number(call.beta)
    return ACTIVATIONS[call.activation](result) if call.activation else result


def multiply(call: Call, out: Tensor) -> None:
    # float64 holds every sum of int8 products exactly.
    x = call.x.to(torch.float64 if call.dtype == torch.int8 else torch.float32)
    by_token, (tokens, columns) = out.T if call.transposed else out, x.shape
    with torch.autocast(x.device.type, enabled=False):
        for rows in slabs(call.rows, max(columns, tokens), x.device, layout.BAND_ROWS):
            if columns:
                sums = x @ layout.dense_rows(call.packed, rows, columns, call.dtype).to(x.dtype).T
            else:
                sums = x.new_zeros(tokens, rows.stop - rows.start)
            by_token[:, rows] = _finish(call, sums, rows)
