"""The description of a GEMM with a 2:4 matrix, and its checks."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import layout
from sparsetile.runtime.numerics import ACTIVATIONS
from sparsetile.runtime.scalars import check_finite
from sparsetile.runtime.tensors import FLOATS, check_tensor, check_writable

_RESULTS = (*FLOATS, torch.int32)
_LARGEST_EXACT_FACTOR = 2**24
_MOST_TOKENS = 2**30
_MOST_INT8_COLUMNS = 2**18 - 4  # Half of them are kept, and each adds up to 128**2 to an int32.


def _check_activation(name: str, value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or value not in ACTIVATIONS):
        raise ValueError(f"{name} must be None or one of {', '.join(ACTIVATIONS)}; got {value!r}")
    return value


def _check_factor(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return check_finite(name, value + 0)  # The sum makes a number of a bool.


class Call(NamedTuple):
    """`activation(alpha * x_scale * weight_scale * (x @ weight.T) + bias + beta * c)`. Tensors may have any strides."""

    x: Tensor  # (..., columns), and the result is (..., rows)
    packed: Tensor
    bias: Tensor | None  # (rows,)
    c: Tensor | None  # like the result, and not read if beta is 0
    x_scale: Tensor | None  # one value, or one for each token
    weight_scale: Tensor | None  # one value, or one for each row
    out: Tensor | None
    rows: int
    columns: int
    dtype: torch.dtype  # the weight's
    out_dtype: torch.dtype | None = None  # `check` chooses one
    backend: str = ""
    quantize: bool = False  # x holds floats, and each token is first quantised to the weight's type.
    activation: Annotated[str | None, _check_activation] = None
    fast_accum: bool = True
    transposed: bool = False  # x is (columns, tokens) and the result is (rows, tokens), as in sparse_matmul.
    alpha: Annotated[float, _check_factor] = 1.0
    beta: Annotated[float, _check_factor] = 0.0

    def token_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:] if self.transposed else self.x.shape[:-1])

    def out_shape(self) -> tuple[int, ...]:
        return (self.rows, *self.token_shape()) if self.transposed else (*self.token_shape(), self.rows)

    def added_c(self) -> Tensor | None:
        return self.c if self.beta != 0 else None


def _check_operands(call: Call) -> None:
    x, packed, rows, columns, name = call.x, call.packed, call.rows, call.columns, "b" if call.transposed else "x"
    check_tensor("packed", packed, (torch.uint8,))
    if packed.shape != (expected := layout.packed_shape(rows, columns, call.dtype.itemsize)):
        raise ValueError(f"packed must have shape {expected}, got {tuple(packed.shape)}")
    check_tensor(name, x, FLOATS if call.quantize else (call.dtype,), packed.device)
    shape = tuple(x.shape)
    if call.transposed and (len(shape) != 2 or shape[0] != columns):
        raise ValueError(f"b must have shape ({columns}, n) for a of {rows} x {columns}, got {shape}")
    if not call.transposed and (not shape or shape[-1] != columns):
        raise ValueError(f"x must have shape (..., {columns}) for a weight of {rows} x {columns}, got {shape}")
    if (tokens := math.prod(call.token_shape())) > _MOST_TOKENS:
        raise ValueError(f"{name} may hold at most 2**30 vectors, got {tokens}; split it")


def _check_term(name: str, tensor: Any, call: Call, shape: tuple[int, ...]) -> None:
    if tensor is not None:
        check_tensor(name, tensor, _RESULTS if call.dtype == torch.int8 else FLOATS, call.packed.device)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def _check_scale(name: str, scale: Any, call: Call, shape: tuple[int, ...]) -> None:
    if scale is not None:
        check_tensor(name, scale, FLOATS, call.packed.device)
        if scale.shape not in ((math.prod(shape),), shape, (*shape, 1)) and scale.numel() != 1:
            raise ValueError(f"{name} must have one element, or shape {shape} or {(*shape, 1)}, got {(*scale.shape,)}")


def _result_dtype(call: Call) -> torch.dtype:
    asked, term = call.out_dtype, call.added_c() if call.bias is None else call.bias
    if call.out is not None:
        if asked not in (None, call.out.dtype):
            raise TypeError(f"out_dtype is {asked}, but out is {call.out.dtype}")
        asked = call.out.dtype
    scaled = call.quantize or call.x_scale is not None or call.weight_scale is not None or call.activation is not None
    exact = call.dtype == torch.int8 and not scaled and (term is None or term.dtype == torch.int32)
    exact = exact and all(abs(f) <= _LARGEST_EXACT_FACTOR and f == int(f) for f in (call.alpha, call.beta))
    if asked is None:
        if call.x.dtype in FLOATS:
            return call.x.dtype
        return torch.int32 if exact else term.dtype if term is not None and term.dtype in FLOATS else torch.bfloat16
    if asked not in (_RESULTS if exact else FLOATS):
        raise TypeError(
            f"the result must be float16, bfloat16 or float32, got {asked}; "
            "int32 is for int8 GEMMs with no scale, activation, fraction or float term"
        )
    return asked


def _refuse_wrapping(call: Call, out_dtype: torch.dtype) -> None:
    if call.dtype == torch.int8 and call.columns > _MOST_INT8_COLUMNS:
        raise ValueError(
            f"an int8 weight may have at most {_MOST_INT8_COLUMNS} columns, or its int32 sums could wrap around; got "
            f"{call.columns}. Split the columns, or use another type"
        )
    if out_dtype == torch.int32 and abs(call.alpha) * call.columns > _MOST_INT8_COLUMNS:
        raise ValueError(
            f"alpha = {call.alpha} times a sum over {call.columns} int8 columns could wrap around in int32; "
            "ask for a float32 result"
        )


def check(call: Call) -> Call:
    _check_operands(call)
    _check_term("bias", call.bias, call, (call.rows,))
    _check_term("c", call.c, call, call.out_shape())
    _check_term("out", call.out, call, call.out_shape())
    if call.c is None and call.beta != 0:
        raise ValueError(f"beta is {call.beta}, so c must be given")
    if call.out is not None:
        check_writable("out", call.out)
    _check_scale("x_scale", call.x_scale, call, call.token_shape())
    _check_scale("weight_scale", call.weight_scale, call, (call.rows,))
    out_dtype = _result_dtype(call)
    _refuse_wrapping(call, out_dtype)
    return call._replace(out_dtype=out_dtype, fast_accum=bool(call.fast_accum))
