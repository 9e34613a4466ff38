"""Smooth-quant and the layer in Triton, for sm80 and later. This module imports without Triton."""

import torch

from sparsetile.ops.moe.call import ExpertsCall, QuantCall
from sparsetile.runtime.triton_support import card_of, unsupported_tensor

_MAX_INT8_TERMS = 2**31 // 128**2 - 1


def unsupported(call: QuantCall) -> str | None:
    return unsupported_tensor(call.x, call.backend)


def unsupported_experts(call: ExpertsCall) -> str | None:
    if feature := unsupported_tensor(call.x, call.backend):
        return feature
    weight = call.down.weight
    if weight.dtype != torch.int8:
        return "fp8 products on cards before sm89" if card_of(weight.device).sm < 89 else None
    return f"int8 sums of more than {_MAX_INT8_TERMS} terms" if max(weight.shape[1:]) > _MAX_INT8_TERMS else None


def smoothquant(call: QuantCall) -> None:
    from sparsetile.ops.moe.portable.quantize import run

    run(call)
