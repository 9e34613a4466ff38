"""Registers the layer's forward pass with PyTorch, and hands each call to a back end."""

from typing import Any

from torch import Tensor

from sparsetile.ops.moe import gradient, portable, torch_backend
from sparsetile.ops.moe.call import ExpertsCall, Projection
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import needs_gradient, refuse_tangents, skips_dispatcher
from sparsetile.runtime.registration import register, register_backward

_REFUSALS = {"portable": portable.unsupported_experts, "torch": lambda call: None}


def forward(call: ExpertsCall) -> Tensor:
    tensors = (*call[:3], *call.gate_up, *call.down)
    if skips_dispatcher(*tensors) and not needs_gradient(call.x, call.weights):
        return _run(call)
    refuse_tangents("QuantizedExperts", call.x, call.weights)
    return _OPERATOR(*tensors, call.activation, call.backend)


def backend_name(call: ExpertsCall) -> str:
    return choose("QuantizedExperts", _REFUSALS, call, call.backend)


def _run(call: ExpertsCall) -> Tensor:
    name = backend_name(call)
    if not call.ids.numel():
        return call.x.new_zeros(call.x.shape)
    if name == "torch":
        return torch_backend.experts(call)
    from sparsetile.ops.moe.portable import layer

    gate_up, down = (Projection(*map(Tensor.contiguous, tensors)) for tensors in (call.gate_up, call.down))
    return layer.run(
        call._replace(ids=call.ids.contiguous(), weights=call.weights.contiguous(), gate_up=gate_up, down=down)
    )


def _implementation(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return _run(ExpertsCall(x, ids, weights, Projection(*rest[:3]), Projection(*rest[3:6]), *rest[6:]))


_OPERATOR = register(
    "quantized_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up_weight, Tensor gate_up_scale, "
    "Tensor gate_up_smooth, Tensor down_weight, Tensor down_scale, Tensor down_smooth, str activation, str backend) "
    "-> Tensor",
    _implementation,
    lambda x, *rest: x.new_empty(x.shape),
)
register_backward(_OPERATOR, gradient.differentiate, gradient.save)
