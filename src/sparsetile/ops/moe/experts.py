"""Registers the layer's forward pass with PyTorch, and hands each call to a back end."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsetile.runtime.backends import choose
from sparsetile.runtime.checks import is_plain

from . import portable, torch_backend
from .call import ExpertsCall, Projection

_library = torch.library.Library("sparsetile", "FRAGMENT")
_library.define(
    "quantized_experts(Tensor x, Tensor ids, Tensor weights, Tensor gate_up_weight, Tensor gate_up_scale, "
    "Tensor gate_up_smooth, Tensor down_weight, Tensor down_scale, Tensor down_smooth, str activation, str backend) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_OPERATOR = torch.ops.sparsetile.quantized_experts.default

_REFUSALS = {"portable": portable.unsupported_experts, "torch": lambda call: None}


def forward(call: ExpertsCall) -> Tensor:
    """A call that nothing watches skips the dispatcher, to save the host's time."""
    tensors = (*call[:3], *call.gate_up, *call.down)
    recorded = torch.is_grad_enabled() and (call.x.requires_grad or call.weights.requires_grad)
    if is_plain(*tensors) and not recorded and not call.x.is_meta:
        return _run(call)
    return _OPERATOR(*tensors, call.activation, call.backend)


def backend_name(call: ExpertsCall) -> str:
    return choose("QuantizedExperts", _REFUSALS, call, call.backend)


def _run(call: ExpertsCall) -> Tensor:
    name = backend_name(call)
    if not call.ids.numel():
        return call.x.new_zeros(call.x.shape)
    if name == "torch":
        return torch_backend.experts(call)
    from .portable import layer

    gate_up, down = (Projection(*map(Tensor.contiguous, tensors)) for tensors in (call.gate_up, call.down))
    return layer.run(
        call._replace(ids=call.ids.contiguous(), weights=call.weights.contiguous(), gate_up=gate_up, down=down)
    )


def _implementation(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    return _run(ExpertsCall(x, ids, weights, Projection(*rest[:3]), Projection(*rest[3:6]), *rest[6:]))


def _no_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError("QuantizedExperts has no backward pass; call it under torch.no_grad()")


_library.impl("quantized_experts", _implementation, "CompositeExplicitAutograd")
torch.library.register_fake("sparsetile::quantized_experts", lambda x, *rest: x.new_empty(x.shape), lib=_library)
torch.library.register_autograd("sparsetile::quantized_experts", _no_backward, lib=_library)
