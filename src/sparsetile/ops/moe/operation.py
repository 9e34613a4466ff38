"""Smooth-quant and the layer as operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.moe import gradient, hopper, portable
from sparsetile.ops.moe import torch as torch_backend
from sparsetile.ops.moe.call import ExpertsCall, QuantCall, check_experts, check_smoothquant
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.plan import eagerly
from sparsetile.runtime.registration import Derivative, no_derivative

_SMOOTHQUANT_BACKENDS = {
    "hopper": hopper.plan_smoothquant,
    "portable": portable.plan_smoothquant,
    "torch": lambda spec: eagerly(torch_backend.smoothquant, spec),
}


def _smoothquant_shapes(call: QuantCall) -> Sequence[Tensor]:
    x, rows = call.x, call.ids.numel()
    return x.new_empty((rows, x.shape[1]), dtype=call.dtype), x.new_empty(rows, dtype=torch.float32)


def _forward_flops(call: ExpertsCall) -> int:
    """Every slot counts, since only the GPU knows which ids are padding."""
    _, hidden, intermediate = call.down_weight.shape
    return 6 * call.ids.numel() * hidden * intermediate


def _save(call: ExpertsCall, out: Tensor) -> tuple[Sequence[Tensor], str]:
    return (call.x, call.ids, call.weights, *call.projections()[0], *call.projections()[1]), call.activation


def _differentiate(saved: Any, activation: str, needed: Sequence[bool], grad: Tensor) -> Sequence[Tensor]:
    return _GRADIENTS((*saved, grad, activation, ""))


SMOOTHQUANT = Operation(
    "moe_smoothquant",
    QuantCall,
    check=check_smoothquant,
    backends=_SMOOTHQUANT_BACKENDS,
    results=2,
    shapes=_smoothquant_shapes,
)
SMOOTHQUANT_INTO = Operation(
    "moe_smoothquant_",
    QuantCall,
    check=check_smoothquant,
    backends=_SMOOTHQUANT_BACKENDS,
    results=0,
    writes=("q", "scales"),
)
EXPERTS = Operation(
    "quantized_experts",
    ExpertsCall,
    check=check_experts,
    backends={
        "hopper": hopper.plan_experts,
        "portable": portable.plan_experts,
        "torch": lambda spec: eagerly(torch_backend.experts, spec),
    },
    results=1,
    shapes=lambda call: [call.x.new_empty(call.x.shape)],
    derivative=Derivative(("x", "weights"), _save, _differentiate),
    flops=_forward_flops,
)
_GRADIENTS = Operation(
    "quantized_experts_backward",
    ExpertsCall,
    check=check_experts,
    backends={"torch": lambda spec: eagerly(gradient.gradients, spec)},
    results=2,
    shapes=lambda call: [call.x.new_empty(call.x.shape), call.weights.new_empty(call.weights.shape)],
    derivative=no_derivative("QuantizedExperts has no second derivative", "grad", "x", "weights"),
    flops=lambda call: _forward_flops(call) // 3 * 5,  # The gate and up GEMMs run again.
)
