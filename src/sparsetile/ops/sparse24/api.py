"""The public GEMMs with a 2:4 matrix."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.operation import GEMM, GEMM_INTO
from sparsetile.ops.sparse24.weight import SparseWeight
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import is_plain, needs_gradient
from sparsetile.runtime.private import is_any_autocast_enabled
from sparsetile.runtime.tensors import FLOATS

_DEFAULT_OPTIONS = tuple(Call._field_defaults.values())[Call._fields.index("activation") - len(Call._fields) :]


def _check_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, SparseWeight):
        raise TypeError(f"{name} must be a SparseWeight from compress_2_4, got {type(weight).__name__}")


def _autocast(x: Any, dtype: torch.dtype) -> tuple[Any, torch.dtype | None]:
    """Under autocast, x in the type of a 16-bit weight, and autocast's type for the result."""
    if isinstance(x, Tensor) and x.dtype in FLOATS and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(dtype) if dtype in FLOATS else x, torch.get_autocast_dtype(x.device.type)
    return x, None


def _refuse_gradient(name: str, scale: Any) -> None:
    if isinstance(scale, Tensor) and needs_gradient(scale):
        raise ValueError(f"{name} requires a gradient, but only the input and the bias get one; detach it")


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
    fp8 sums are folded into a wider total as they grow. `fast_accum=False` makes Hopper fold every 256 columns.
    """
    _check_weight("weight", weight)
    if x_scale is not None or weight_scale is not None:
        _refuse_gradient("x_scale", x_scale)
        _refuse_gradient("weight_scale", weight_scale)
    if is_any_autocast_enabled():
        x, cast = _autocast(x, weight.dtype)
        out_dtype = out_dtype or cast
    rows, columns = weight.shape
    tensors = x, weight._packed, bias, None, x_scale, weight_scale, None
    return GEMM(
        Call(*tensors, rows, columns, weight.dtype, out_dtype, forced_backend(), False, activation, fast_accum)
    )[0]


def run_layer(
    x: Tensor, packed: Tensor, bias: Tensor | None, scale: Tensor | None, rows: int, columns: int, dtype: torch.dtype
) -> Tensor:
    """`SparseLinear`'s forward pass. An 8-bit layer has a `scale`, and quantises its tokens.

    The call is a plain tuple, since with few tokens the host's time is all that a layer takes.
    """
    out_dtype, quantize = None, scale is not None
    if is_any_autocast_enabled():
        x, out_dtype = _autocast(x, dtype)
    call = x, packed, bias, None, None, scale, None, rows, columns, dtype, out_dtype, forced_backend(), quantize
    return GEMM(call + _DEFAULT_OPTIONS)[0]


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
    if is_any_autocast_enabled():
        b, cast = _autocast(b, a.dtype)
        out_dtype = out_dtype or cast if out is None else out_dtype
    (rows, columns), tensors = a.shape, (b, a._packed, None, c, None, None, out)
    call = Call(*tensors, rows, columns, a.dtype, out_dtype, forced_backend(), transposed=True, alpha=alpha, beta=beta)
    if out is None:
        return GEMM(call)[0]
    if is_plain(b, c, out) and not needs_gradient(b, c, out) and not out.is_neg():
        GEMM_INTO(call)
        return out
    return out.copy_(GEMM(GEMM.checked(call)._replace(out=None))[0])  # PyTorch knows how to follow a copy.
