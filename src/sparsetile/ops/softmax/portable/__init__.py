"""Softmax in Triton, for sm80 and later. This module imports without Triton; the kernels load at their first use."""

from torch import Tensor

from sparsetile.ops.softmax.call import Call, unsupported_size
from sparsetile.runtime.triton_support import unsupported_tensor


def unsupported(call: Call) -> str | None:
    refusal = unsupported_tensor(call.x, call.backend) or unsupported_size(call.x)
    return refusal or (None if call.mask is None else unsupported_tensor(call.mask, call.backend))


def run(call: Call, out: Tensor) -> None:
    from sparsetile.ops.softmax.portable import passes

    passes.run(call, out)
