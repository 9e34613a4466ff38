"""Registers `moe_smoothquant` with PyTorch, and hands each call to a back end."""

import torch
from torch import Tensor

from sparsetile.ops.moe import hopper, portable, torch_backend
from sparsetile.ops.moe.call import QuantCall
from sparsetile.runtime.backends import choose_name as choose
from sparsetile.runtime.checks import skips_dispatcher
from sparsetile.runtime.registration import register

_REFUSALS = {"hopper": hopper.unsupported, "portable": portable.unsupported, "torch": lambda call: None}
_KERNELS = {"hopper": hopper.smoothquant, "portable": portable.smoothquant, "torch": torch_backend.smoothquant}


def allocate(x: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty((rows, x.shape[1]), dtype=dtype), x.new_empty(rows, dtype=torch.float32)


def write(call: QuantCall) -> None:
    """Fill `call.q` and `call.scales`."""
    if call.x.requires_grad or call.smooth.requires_grad:
        call = call._replace(x=call.x.detach(), smooth=call.smooth.detach())
    if skips_dispatcher(*call[:5]):
        _run(call)
        torch.autograd.graph.increment_version((call.q, call.scales))  # Autograd may have saved their old values.
    else:
        _OPERATOR(*call)


def backend_name(call: QuantCall) -> str:
    return choose("moe_smoothquant", _REFUSALS, call, call.backend)


def _run(call: QuantCall) -> None:
    kernel = _KERNELS[backend_name(call)]
    x, smooth, ids, q, scales, backend = call
    if not q.numel() or not smooth.numel():
        q.zero_()
        scales.zero_()
        return
    direct = q.stride(1) == 1 and scales.stride(0) == 1
    results = (q, scales) if direct else allocate(x, len(q), q.dtype)
    kernel(
        QuantCall(x if x.stride(1) == 1 else x.contiguous(), smooth.contiguous(), ids.contiguous(), *results, backend)
    )
    if not direct:
        q.copy_(results[0])
        scales.copy_(results[1])


def quantize(x: Tensor, smooth: Tensor, ids: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor]:
    """`moe_smoothquant` for a caller that is itself inside an operator."""
    q, scales = allocate(x, ids.numel(), dtype)
    _run(QuantCall(x, smooth, ids, q, scales, backend))
    return q, scales


_OPERATOR = register(
    "moe_smoothquant(Tensor x, Tensor smooth, Tensor ids, Tensor(a!) q, Tensor(b!) scales, str backend) -> ()",
    lambda *fields: _run(QuantCall(*fields)),
    lambda *fields: None,
)
