"""The GEMM in plain PyTorch. It expands a few rows of the weight at a time, so it saves memory but no arithmetic."""

import math

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import layout
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.groups import slabs
from sparsetile.runtime.numerics import ACTIVATIONS, LARGEST
from sparsetile.runtime.plan import Plan, eagerly


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`(q, scales)` with `matrix` close to `q * scales[:, None]`. Zeros stay zeros, and a zero row has scale 0."""
    wide, largest = matrix.float(), LARGEST[dtype]
    scales = wide.abs().amax(1) / largest if matrix.shape[1] else wide.new_zeros(len(wide))
    scaled = (wide / scales.masked_fill(scales == 0, 1.0)[:, None]).clamp_(-largest, largest)
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scales


def _by_token(call: Call, tensor: Tensor) -> Tensor:
    return tensor.T if call.transposed else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _finish(call: Call, sums: Tensor, x_scale: Tensor | None, rows: slice) -> Tensor:
    exact = call.out_dtype == torch.int32
    number = int if exact else float
    result = sums.to(torch.int64 if exact else torch.float32) * number(call.alpha)
    if call.weight_scale is not None:
        result *= call.weight_scale.flatten().expand(call.rows)[rows]
    if x_scale is not None:
        result *= x_scale.flatten()[:, None]
    if call.bias is not None:
        result += call.bias[rows]
    if (c := call.added_c()) is not None:
        result += _by_token(call, c)[:, rows].to(result.dtype) * number(call.beta)
    return ACTIVATIONS[call.activation](result) if call.activation else result


def _multiply(call: Call) -> Tensor:
    out = call.x.new_empty(call.out_shape(), dtype=call.out_dtype) if call.out is None else call.out
    x, x_scale, packed = _by_token(call, call.x), call.x_scale, call.packed.contiguous()
    if call.quantize:
        x, x_scale = quantize_rows(x, call.dtype)
    x = x.to(torch.float64 if call.dtype == torch.int8 else torch.float32)  # float64 holds every int8 sum exactly.
    with torch.autocast(x.device.type, enabled=False):
        for rows in slabs(call.rows, max(x.shape), x.device, layout.BAND_ROWS):
            if call.columns:
                sums = x @ layout.dense_rows(packed, rows, call.columns, call.dtype).to(x.dtype).T
            else:
                sums = x.new_zeros(len(x), rows.stop - rows.start)
            _by_token(call, out)[:, rows] = _finish(call, sums, x_scale, rows)
    return out


def plan(spec: Call) -> Plan:
    return eagerly(_multiply, spec)
