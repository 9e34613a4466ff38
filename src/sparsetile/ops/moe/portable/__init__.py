"""Smooth-quant and the layer in Triton, for sm80 and later. This module imports without Triton."""

from sparsetile.ops.attention.portable.support import unsupported_tensor

from ..call import QuantCall


def unsupported(call: QuantCall) -> str | None:
    return unsupported_tensor(call.x, call.backend)


def smoothquant(call: QuantCall) -> None:
    from .quantize import run

    run(call)
