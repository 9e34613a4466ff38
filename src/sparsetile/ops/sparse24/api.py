"""The public products with a 2:4 matrix. They check their arguments and build a `Call`."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import ACTIVATIONS, Call
from sparsetile.ops.sparse24.operators import multiply
from sparsetile.ops.sparse24.shortcut import learn, repeat
from sparsetile.ops.sparse24.weight import SparseWeight
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.repeats import repeat_key
from sparsetile.runtime.scalars import check_finite

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RESULTS = (*FLOATS, torch.int32)
_LARGEST_EXACT_FACTOR = 2**24
_MOST_TOKENS = 2**30


def _check_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, SparseWeight):
        raise TypeError(f"{name} must be a SparseWeight from compress_2_4, got {type(weight).__name__}")


def _check_tensor(name: str, tensor: Any, weight: SparseWeight, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))} for this weight, got {tensor.dtype}")
    if tensor.device != weight.device:
        raise ValueError(f"{name} must be on the sparse matrix's device, {weight.device}, got {tensor.device}")


def _check_term(name: str, tensor: Any, weight: SparseWeight, shape: tuple[int, ...]) -> None:
    _check_tensor(name, tensor, weight, _RESULTS if weight.dtype == torch.int8 else FLOATS)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def _autocast(x: Any, weight: SparseWeight, out_dtype: torch.dtype | None) -> tuple[Any, torch.dtype | None]:
    """Under autocast the product runs in the weight's 16-bit type, and its result has autocast's."""
    if torch._C._is_any_autocast_enabled() and isinstance(x, Tensor) and x.dtype in FLOATS and weight.dtype in FLOATS:
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return x.to(weight.dtype), out_dtype or torch.get_autocast_dtype(device)
    return x, out_dtype


def _scale(name: str, scale: Tensor, weight: SparseWeight, shape: tuple[int, ...]) -> Tensor:
    """One fp32 value for each element of `shape`, flat."""
    _check_tensor(name, scale, weight, FLOATS)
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


def sparse_linear(
    x: Tensor,
    weight: SparseWeight,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = True,
) -> Tensor:
    """`activation(x_scale * weight_scale * (x @ weight.T) + bias)`, contiguous. Gradients flow to `x` and `bias`.

    `x` is `(..., columns)` in the weight's type. `x_scale` has a value for each token and `weight_scale` for each row
    of the weight, or either has just one. `activation` is `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
    `fast_accum=False` sums fp8 products in full fp32.
    """
    _check_weight("weight", weight)
    tensors = x, bias, None, weight._packed, x_scale, weight_scale, None
    key = repeat_key(tensors, ("linear", weight.shape, weight.dtype, activation, out_dtype, fast_accum))
    if key is not None and (out := repeat(key, tensors)) is not None:
        return out
    x, out_dtype = _autocast(x, weight, out_dtype)
    _check_tensor("x", x, weight, (weight.dtype,))
    call = _linear_call(x, weight, bias, (x_scale, weight_scale), activation, out_dtype, fast_accum)
    out, launch = multiply(call)
    return learn(key, tensors, call, launch, _with_leading_dimensions(out, x))


def quantized_linear(x: Tensor, weight: SparseWeight, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """A product of floats with an 8-bit weight. Each token is quantised, and gradients pass straight through that."""
    tensors = x, bias, None, weight._packed, None, weight_scale, None
    key = repeat_key(tensors, ("quantized", weight.shape, weight.dtype))
    if key is not None and (out := repeat(key, tensors)) is not None:
        return out
    _check_tensor("x", x, weight, FLOATS)
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    out_dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    call = _linear_call(x, weight, bias, (None, weight_scale), None, out_dtype, True)
    out, launch = multiply(call)
    return learn(key, tensors, call, launch, _with_leading_dimensions(out, x))


def _with_leading_dimensions(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _linear_call(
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
    if activation is not None and (not activation or activation not in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(list(ACTIVATIONS)[1:])}; got {activation!r}")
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


def sparse_matmul(
    a: SparseWeight,
    b: Tensor,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c`. `b` may be row-major or column-major, and `out` may be `c`.

    With `beta == 0`, `c` is not read. Gradients flow to `b` and `c`.
    """
    _check_weight("a", a)
    tensors = b, None, c, a._packed, None, None, out
    key = repeat_key(tensors, ("matmul", a.shape, a.dtype, alpha, beta, out_dtype))
    if key is not None and (result := repeat(key, tensors)) is not None:
        return result
    b, autocast_dtype = _autocast(b, a, None)
    _check_tensor("b", b, a, (a.dtype,))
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
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"out_dtype is {out_dtype}, but out is {out.dtype}")
    whole = a.dtype == torch.int8 and all(abs(f) <= _LARGEST_EXACT_FACTOR and f == int(f) for f in (alpha, beta))
    term = c if beta != 0 else None
    call = Call(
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
    result, launch = multiply(call, out)
    return learn(key, tensors, call, launch, result)
