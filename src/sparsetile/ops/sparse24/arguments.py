"""Checks the arguments of the products, and builds their `Call`."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.weight import SparseWeight
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.numerics import ACTIVATIONS
from sparsetile.runtime.scalars import check_finite
from sparsetile.runtime.tensors import FLOATS, check_tensor, check_writable

_RESULTS = (*FLOATS, torch.int32)
_LARGEST_EXACT_FACTOR = 2**24
_MOST_TOKENS = 2**30


def check_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, SparseWeight):
        raise TypeError(f"{name} must be a SparseWeight from compress_2_4, got {type(weight).__name__}")


def _check_term(name: str, tensor: Any, weight: SparseWeight, shape: tuple[int, ...]) -> None:
    check_tensor(name, tensor, _RESULTS if weight.dtype == torch.int8 else FLOATS, weight.device)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def autocast(x: Any, weight: SparseWeight, out_dtype: torch.dtype | None) -> tuple[Any, torch.dtype | None]:
    """Under autocast the product runs in the weight's 16-bit type, and its result has autocast's."""
    if torch._C._is_any_autocast_enabled() and isinstance(x, Tensor) and x.dtype in FLOATS and weight.dtype in FLOATS:
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return x.to(weight.dtype), out_dtype or torch.get_autocast_dtype(device)
    return x, out_dtype


def _scale(name: str, scale: Tensor, weight: SparseWeight, shape: tuple[int, ...]) -> Tensor:
    """One fp32 value for each element of `shape`, flat."""
    check_tensor(name, scale, FLOATS, weight.device)
    if scale.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but only the input and the bias get one; detach it")
    count = math.prod(shape)
    if scale.shape != (count,):
        if scale.numel() != 1 and scale.shape != shape and scale.shape != (*shape, 1):
            raise ValueError(f"{name} must have one element, or shape {shape} or {(*shape, 1)}, got {(*scale.shape,)}")
        scale = scale.reshape(-1).expand(count)
    return scale if scale.dtype == torch.float32 else scale.float()


def _result_dtype(weight: SparseWeight, asked: Any, term: Tensor | None, whole: bool) -> torch.dtype:
    """`term` is what is added to the product. `whole` says that nothing else makes fractions of integer sums."""
    exact = whole and weight.dtype == torch.int8 and (term is None or term.dtype == torch.int32)
    if asked is None:
        if weight.dtype in FLOATS:
            return weight.dtype
        return torch.int32 if exact else term.dtype if term is not None and term.dtype in FLOATS else torch.bfloat16
    if asked not in (_RESULTS if exact else FLOATS):
        raise TypeError(
            f"the result must be float16, bfloat16 or float32, got {asked}; "
            "int32 is for int8 products with no scale, activation, fraction or float term"
        )
    return asked


def _check_tokens(name: str, tokens: int) -> None:
    if tokens > _MOST_TOKENS:
        raise ValueError(f"{name} may hold at most 2**30 vectors, got {tokens}; split it")


def linear_call(
    x: Tensor,
    weight: SparseWeight,
    bias: Tensor | None,
    scales: tuple[Tensor | None, Tensor | None],
    activation: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> Call:
    (rows, columns), (x_scale, weight_scale), shape = weight.shape, scales, tuple(x.shape)
    if not shape or shape[-1] != columns:
        raise ValueError(f"x must have shape (..., {columns}) for a weight of {rows} x {columns}, got {shape}")
    if activation is not None and (not isinstance(activation, str) or activation not in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}; got {activation!r}")
    if bias is not None:
        _check_term("bias", bias, weight, (rows,))
    leading = shape[:-1]
    tokens, whole = math.prod(leading), x_scale is None and weight_scale is None and activation is None
    _check_tokens("x", tokens)
    return Call(
        x=x if len(shape) == 2 else x.reshape(tokens, columns),
        bias=bias,
        c=None,
        packed=weight._packed,
        x_scale=None if x_scale is None else _scale("x_scale", x_scale, weight, leading),
        weight_scale=None if weight_scale is None else _scale("weight_scale", weight_scale, weight, (rows,)),
        rows=rows,
        dtype=weight.dtype,
        out_dtype=_result_dtype(weight, out_dtype, bias, whole),
        activation=activation or "",
        fast_accum=bool(fast_accum),
        backend=forced_backend(),
    )


def matmul_call(
    a: SparseWeight,
    b: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Call:
    b, autocast_dtype = autocast(b, a, None)
    check_tensor("b", b, (a.dtype,), a.device)
    rows, columns = a.shape
    if b.dim() != 2 or b.shape[0] != columns:
        raise ValueError(f"b must have shape ({columns}, n) for a of {rows} x {columns}, got {tuple(b.shape)}")
    _check_tokens("b", b.shape[1])
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, (int, float)):
            raise TypeError(f"{name} must be a Python number, got {type(factor).__name__}")
        check_finite(name, factor + 0)  # The sum makes a number of a bool.
    if c is not None:
        _check_term("c", c, a, (rows, b.shape[1]))
    elif beta != 0:
        raise ValueError(f"beta is {beta}, so c must be given")
    if out is not None:
        _check_term("out", out, a, (rows, b.shape[1]))
        check_writable("out", out)
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    whole = a.dtype == torch.int8 and all(abs(f) <= _LARGEST_EXACT_FACTOR and f == int(f) for f in (alpha, beta))
    term = c if beta != 0 else None
    return Call(
        x=b.T,
        bias=None,
        c=term,
        packed=a._packed,
        x_scale=None,
        weight_scale=None,
        rows=rows,
        dtype=a.dtype,
        out_dtype=_result_dtype(a, out_dtype or autocast_dtype if out is None else out.dtype, term, whole),
        alpha=float(alpha),
        beta=float(beta),
        transposed=True,
        backend=forced_backend(),
    )
