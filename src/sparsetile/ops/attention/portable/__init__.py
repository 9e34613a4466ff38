"""Attention in Triton, for sm80 and later. This module imports without Triton; the kernels load at their first use."""

from torch import Tensor

from sparsetile.ops.attention.call import Call, Gradients
from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.runtime.triton_support import unsupported_tensor


def unsupported(call: Call) -> str | None:
    longest = max(min(call.max_seqlen_q, call.q.shape[-3]), min(call.max_seqlen_k, call.k.shape[-3]))
    return unsupported_tensor(call.q, call.backend) or unsupported_tiles(call.batch * call.q.shape[-2], longest)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    from sparsetile.ops.attention.portable import passes

    return passes.forward(call)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, bias_grad: bool
) -> Gradients:
    from sparsetile.ops.attention.portable import passes

    return passes.backward(call, out, lse, grad_out, grad_lse, bias_grad)
