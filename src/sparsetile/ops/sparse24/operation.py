"""The 2:4 GEMM as an operation: its back ends, its derivative, and the form of it that writes to `out`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import hopper, layout, portable
from sparsetile.ops.sparse24 import torch as torch_backend
from sparsetile.ops.sparse24.call import Call, check
from sparsetile.runtime.form import ALIGNMENT, Form
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.registration import Derivative, register

Planner = Callable[[Call], Plan | str]

_BACKENDS: dict[str, Planner] = {"hopper": hopper.plan, "portable": portable.plan, "torch": torch_backend.plan}

_TO_DENSE = register(
    "sparse_to_dense(Tensor packed, SymInt rows, SymInt columns, ScalarType dtype) -> Tensor",
    layout.to_dense,
    lambda packed, rows, columns, dtype: packed.new_empty((rows, columns), dtype=dtype),
)


def _save(call: Call, out: Tensor) -> tuple[Sequence[Tensor | None], Any]:
    x, bias = (call.x, call.bias) if call.activation else (None, None)
    tensors = x, call.packed, bias, None, call.x_scale, call.weight_scale, None
    return tensors, (tuple(call)[len(tensors) :], call.x.dtype)


def _through_activation(call: Call, grad: Tensor) -> Tensor:
    """The activation's input was never stored, so it is computed again."""
    (before,), grad = GEMM(call._replace(activation=None, out_dtype=torch.float32)), grad.float()
    if call.activation == "relu":
        return torch.where(before > 0, grad, 0)
    if call.activation == "silu":
        gate = before.sigmoid()
        return grad * gate * (1 + before * (1 - gate))
    return torch.ops.aten.gelu_backward(grad, before, approximate="none" if call.activation == "gelu" else "tanh")


def _input_gradient(call: Call, grad: Tensor, x_dtype: torch.dtype) -> Tensor:
    """The transposed weight is not 2:4, so this is a dense GEMM with a temporary copy."""
    scaled = call.x_scale is not None or call.weight_scale is not None or call.alpha != 1
    dtype = torch.float32 if scaled or call.dtype.itemsize == 1 else x_dtype
    grad = (grad.T if call.transposed else grad).to(dtype)
    if call.weight_scale is not None:
        grad = grad * call.weight_scale.flatten()
    with torch.autocast(grad.device.type, enabled=False):
        result = grad @ _TO_DENSE(call.packed, call.rows, call.columns, call.dtype).to(dtype)
    if call.x_scale is not None:
        result = result * call.x_scale.reshape(() if call.x_scale.numel() == 1 else (*result.shape[:-1], 1))
    result = (result if call.alpha == 1 else result * call.alpha).to(x_dtype)
    return result.T if call.transposed else result


def _differentiate(saved: Any, kept: Any, needed: Sequence[bool], grad: Tensor) -> Sequence[Tensor | None]:
    (scalars, x_dtype), (needs_x, needs_bias, needs_c) = kept, needed
    call = Call(*saved, *scalars)
    grad = _through_activation(call, grad) if call.activation else grad
    return (
        _input_gradient(call, grad, x_dtype) if needs_x else None,
        grad[None].flatten(0, -2).sum(0, dtype=torch.float32) if needs_bias else None,
        grad * call.beta if needs_c and call.beta != 0 else None,
    )


def _flops(call: Call) -> int:
    """Those of the dense GEMM, so that pruning does not change a model's count."""
    return 2 * math.prod(call.token_shape()) * call.rows * call.columns


def _can_write_directly(out: Tensor, x: Tensor, c: Tensor | None) -> bool:
    """Each element of `out` may be read only as the same element of `c`."""
    storage = out.untyped_storage().data_ptr()
    if storage == x.untyped_storage().data_ptr():
        return False
    if c is None or storage != c.untyped_storage().data_ptr():
        return True
    return (c.data_ptr(), c.stride(), c.dtype) == (out.data_ptr(), out.stride(), out.dtype)


def _writing(planner: Planner) -> Planner:
    """A spec does not say which tensors share memory, so each run chooses between two plans."""

    def plan(spec: Call) -> Plan | str:
        direct, apart = planner(spec), planner(spec._replace(out=None))
        if isinstance(direct, str) or isinstance(apart, str):
            return direct

        def run(call: Any) -> tuple[Tensor, ...]:
            x, _, _, c, _, _, out, *_ = call
            if _can_write_directly(out, x, c):
                direct(call)
            else:
                out.copy_(apart(call)[0])
            return ()

        return run

    return plan


GEMM = Operation(
    "sparse_gemm",
    Call,
    check=check,
    backends=_BACKENDS,
    results=1,
    shapes=lambda call: [call.x.new_empty(call.out_shape(), dtype=call.out_dtype)],
    derivative=Derivative(("x", "bias", "c"), _save, _differentiate),
    flops=_flops,
)
GEMM_INTO = Operation(
    "sparse_gemm_",
    Call,
    check=check,
    backends={name: _writing(planner) for name, planner in _BACKENDS.items()},
    results=0,
    writes=("out",),
    flops=_flops,
)


def spec_of(call: Call) -> Call:
    """The checked spec of a call, for a caller that plans it with a tiling of its own."""
    tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
    forms: dict[str, Any] = {
        name: Form(Call._fields.index(name), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT)
        for name, x in tensors.items()
    }
    return GEMM.checked(call._replace(**forms))
