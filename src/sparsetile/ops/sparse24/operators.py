"""Registers the product with PyTorch, and hands each call to a back end."""

from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import layout, torch_backend
from sparsetile.ops.sparse24.call import TENSOR_FIELDS, Call
from sparsetile.ops.sparse24.cuda import hopper, portable, quantizer
from sparsetile.ops.sparse24.cuda.launch import Launch
from sparsetile.ops.sparse24.quantize import quantize_rows
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import needs_gradient, refuse_tangents, skips_dispatcher
from sparsetile.runtime.registration import register, register_backward

_BACKENDS: dict[str, Any] = {"hopper": hopper, "portable": portable, "torch": torch_backend}
_REFUSALS = {name: backend.unsupported for name, backend in _BACKENDS.items()}


def multiply(call: Call, out: Tensor | None = None) -> tuple[Tensor, Launch | None]:
    """The result, and its launch if it took no other work than the quantizer's kernel.

    An eager call that needs no gradient skips the dispatcher, and writes straight into `out` where that is safe.
    """
    tensors: tuple[Any, ...] = (*call[:TENSOR_FIELDS], out)
    if skips_dispatcher(*tensors) and not needs_gradient(*tensors):
        if out is None:
            return _compute(call, call.new_out())
        if can_write_directly(out, call.x, call.c):
            torch.autograd.graph.increment_version(out)
            return _compute(call, out)
    refuse_tangents("2:4 product", *tensors)
    result = _PRODUCT(*call)
    return result if out is None else out.copy_(result), None


def can_write_directly(out: Tensor, x: Tensor, c: Tensor | None) -> bool:
    """Each element of `out` must be its own, and may be read only as the same element of `c`."""
    storage = out.untyped_storage().data_ptr()
    if 0 in out.stride() or storage == x.untyped_storage().data_ptr():
        return False
    if c is None or storage != c.untyped_storage().data_ptr():
        return True
    return (c.data_ptr(), c.stride(), c.dtype) == (out.data_ptr(), out.stride(), out.dtype)


def backend_name(call: Call) -> str:
    return choose("2:4 product", _REFUSALS, call, call.backend)


def _compute(call: Call, out: Tensor) -> tuple[Tensor, Launch | None]:
    backend = _BACKENDS[backend_name(call)]
    if not (call.rows and call.x.numel()):
        backend = torch_backend
    if call.x.dtype == call.dtype:
        return out, backend.multiply(call, out)
    fused = backend is not torch_backend and quantizer.can_read(call.x)
    x, x_scale = quantizer.prepare(call.x, call.dtype).run(call.x) if fused else quantize_rows(call.x, call.dtype)
    launch = backend.multiply(call._replace(x=x, x_scale=x_scale), out)
    return out, launch if fused else None


def _product(*fields: Any) -> Tensor:
    call = Call(*fields)
    expected = layout.packed_shape(call.rows, call.x.shape[1], call.dtype.itemsize)
    if call.packed.shape != expected or call.packed.dtype != torch.uint8:
        raise ValueError(f"packed must be uint8 {expected}, got {call.packed.dtype} {tuple(call.packed.shape)}")
    with torch.no_grad():
        return _compute(call._replace(packed=call.packed.contiguous()), call.new_out())[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = Call(*inputs)
    x, bias = (call.x, call.bias) if call.activation else (None, None)
    ctx.save_for_backward(x, bias, None, call.packed, call.x_scale, call.weight_scale)
    ctx.scalars, ctx.columns, ctx.x_dtype = inputs[TENSOR_FIELDS:], call.x.shape[1], call.x.dtype


def _through_activation(call: Call, grad: Tensor) -> Tensor:
    """The activation's input was never stored, so it is computed again."""
    before, grad = _PRODUCT(*call._replace(activation="", out_dtype=torch.float32)), grad.float()
    if call.activation == "relu":
        return torch.where(before > 0, grad, 0)
    if call.activation == "silu":
        gate = before.sigmoid()
        return grad * gate * (1 + before * (1 - gate))
    return torch.ops.aten.gelu_backward(grad, before, approximate="none" if call.activation == "gelu" else "tanh")


def _input_gradient(call: Call, grad: Tensor, columns: int, x_dtype: torch.dtype) -> Tensor:
    """The transposed weight is not 2:4, so this is a dense product with a temporary copy."""
    scaled = call.x_scale is not None or call.weight_scale is not None or call.alpha != 1
    dtype = torch.float32 if scaled or x_dtype != call.dtype or x_dtype.itemsize == 1 else x_dtype
    if call.weight_scale is not None:
        grad = grad * call.weight_scale
    with torch.autocast(grad.device.type, enabled=False):
        result = grad.to(dtype) @ _TO_DENSE(call.packed, call.rows, columns, call.dtype).to(dtype)
    if call.x_scale is not None:
        result = result * call.x_scale[:, None]
    return (result if call.alpha == 1 else result * call.alpha).to(x_dtype)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    call = Call(*ctx.saved_tensors, *ctx.scalars)
    needs_x, needs_bias, needs_c = ctx.needs_input_grad[:3]
    grad = _through_activation(call, grad) if call.activation else grad
    by_token = grad.T if call.transposed else grad
    return (
        _input_gradient(call, by_token, ctx.columns, ctx.x_dtype) if needs_x else None,
        by_token.sum(0, dtype=torch.float32) if needs_bias else None,
        grad * call.beta if needs_c else None,
        *(None,) * (len(call) - 3),
    )


def _dense_shape(packed: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((rows, columns), dtype=dtype)


_PRODUCT = register(
    "sparse_product(Tensor x, Tensor? bias, Tensor? c, Tensor packed, Tensor? x_scale, Tensor? weight_scale, "
    "SymInt rows, ScalarType dtype, ScalarType out_dtype, str activation, float alpha, float beta, bool fast_accum, "
    "bool transposed, str backend) -> Tensor",
    _product,
    lambda *fields: Call(*fields).new_out(),
)
_TO_DENSE = register(
    "sparse_to_dense(Tensor packed, SymInt rows, SymInt columns, ScalarType dtype) -> Tensor",
    layout.to_dense,
    _dense_shape,
)
register_backward(_PRODUCT, _differentiate, _save)
