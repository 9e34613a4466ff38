"""Rotary embedding's two operations, one of which works in place, and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.rotary import portable
from sparsetile.ops.rotary import torch as torch_backend
from sparsetile.ops.rotary.call import Call, check, check_in_place, check_values
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.registration import Derivative


def _save(call: Call, *results: Tensor) -> tuple[Sequence[Tensor | None], Any]:
    offsets = None if call.offsets is None else call.offsets.clone()  # Callers advance theirs in place.
    return (call.cos, call.sin, offsets, call.cu_seqlens), call._replace(conjugate=not call.conjugate)[5:]


def _differentiate(tensors: Any, scalars: Any, needed: Sequence[bool], grad: Tensor) -> tuple[Tensor, ...]:
    """The transpose of a rotation is the rotation the other way, also for tables that scale."""
    return ROTARY((grad, *tensors, *scalars))


class InPlace(torch.autograd.Function):
    """`ROTARY_IN_PLACE` as a node of autograd's graph, for ordinary tensors in eager code."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call) -> Tensor:
        ROTARY_IN_PLACE(call)
        tensors, ctx.scalars = _save(call)
        ctx.save_for_backward(*tensors)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _differentiate(ctx.saved_tensors, ctx.scalars, (True,), grad)[0], None


ROTARY = Operation(
    "rotary",
    Call,
    check=check,
    backends={"portable": portable.plan, "torch": torch_backend.plan},
    results=1,
    shapes=lambda call: [call.x.new_empty(call.x.shape)],
    derivative=Derivative(("x",), _save, _differentiate),
    check_values=check_values,
)
ROTARY_IN_PLACE = Operation(
    "rotary_",
    Call,
    check=check_in_place,
    backends={"portable": portable.plan_in_place, "torch": torch_backend.plan_in_place},
    results=0,
    writes=("x",),
    check_values=check_values,
)
