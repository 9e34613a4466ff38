"""The public products with a 2:4 matrix."""

import torch
from torch import Tensor

from sparsetile.ops.sparse24.arguments import autocast, check_weight, linear_call, matmul_call
from sparsetile.ops.sparse24.operators import multiply
from sparsetile.ops.sparse24.shortcut import learn, repeat
from sparsetile.ops.sparse24.weight import SparseWeight
from sparsetile.runtime.repeats import repeat_key
from sparsetile.runtime.tensors import FLOATS, check_tensor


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
    check_weight("weight", weight)
    tensors = x, bias, None, weight._packed, x_scale, weight_scale, None
    key = repeat_key(tensors, ("linear", weight.shape, weight.dtype, activation, out_dtype, fast_accum))
    if key is not None and (out := repeat(key, tensors)) is not None:
        return out
    x, out_dtype = autocast(x, weight, out_dtype)
    check_tensor("x", x, (weight.dtype,), weight.device)
    call = linear_call(x, weight, bias, (x_scale, weight_scale), activation, out_dtype, fast_accum)
    out, launch = multiply(call)
    return learn(key, tensors, call, launch, _with_leading_dimensions(out, x))


def quantized_linear(x: Tensor, weight: SparseWeight, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """A product of floats with an 8-bit weight. Each token is quantised, and gradients pass straight through that."""
    tensors = x, bias, None, weight._packed, None, weight_scale, None
    key = repeat_key(tensors, ("quantized", weight.shape, weight.dtype))
    if key is not None and (out := repeat(key, tensors)) is not None:
        return out
    check_tensor("x", x, FLOATS, weight.device)
    cast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    out_dtype = torch.get_autocast_dtype(x.device.type) if cast else x.dtype
    call = linear_call(x, weight, bias, (None, weight_scale), None, out_dtype, True)
    out, launch = multiply(call)
    return learn(key, tensors, call, launch, _with_leading_dimensions(out, x))


def _with_leading_dimensions(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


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
    check_weight("a", a)
    tensors = b, None, c, a._packed, None, None, out
    key = repeat_key(tensors, ("matmul", a.shape, a.dtype, alpha, beta, out_dtype))
    if key is not None and (result := repeat(key, tensors)) is not None:
        return result
    call = matmul_call(a, b, c, alpha, beta, out, out_dtype)
    result, launch = multiply(call, out)
    return learn(key, tensors, call, launch, result)
