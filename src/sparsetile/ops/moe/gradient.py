"""The gradients of `QuantizedExperts`' tokens and routing weights, which pass straight through the rounding.

Slots are sorted by expert into blocks of one size, and a batched GEMM multiplies each block by its expert's weights.
The number of blocks depends on the shapes alone, so nothing waits for the GPU.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sparsetile.ops.moe.call import ExpertsCall, Projection
from sparsetile.ops.moe.torch import quantize_rows
from sparsetile.runtime.numerics import ACTIVATIONS

_VALUES_A_STEP = 2**26  # Of the weights and activations that are widened at a time.
_DERIVATIVES: dict[str, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
}


def _sort_into_blocks(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's expert, the slot in each row of each block, and each slot's row. `ids` is flat, and all valid."""
    size = -(-len(ids) // experts)
    blocks = min(len(ids), 2 * experts)  # Each expert leaves at most one block partly filled.
    sorted_ids, order = ids.sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))
    counts = (bounds.diff() + size - 1) // size
    ends = counts.cumsum(0)
    shifts = (ends - counts) * size - bounds[:-1]
    rows = torch.empty_like(ids).scatter_(0, order, torch.arange(len(ids), device=ids.device) + shifts[sorted_ids])
    slots = ids.new_zeros(blocks * size).scatter_(0, rows, torch.arange(len(ids), device=ids.device))
    owners = torch.searchsorted(ends, torch.arange(blocks, device=ids.device), right=True).clamp_(max=experts - 1)
    return owners, slots.view(blocks, size), rows


class _Gathered:
    """One projection's weights for a run of blocks, in a float type that holds 8-bit values exactly."""

    def __init__(self, projection: Projection, owners: Tensor, dtype: torch.dtype) -> None:
        self.stored = projection.weight.dtype
        self.weight = projection.weight.view(torch.int8)[owners].view(self.stored).to(dtype)
        self.scale, self.smooth = projection.scale[owners, None], projection.smooth[owners, None]

    def rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The smoothed input as the forward pass quantised it, and its scales."""
        steps, scales = quantize_rows(x.float() * self.smooth, self.stored)
        return steps.to(self.weight.dtype), scales[..., None]

    def backward(self, grad: Tensor) -> Tensor:
        """The gradient of the smoothed input."""
        return ((grad * self.scale).to(self.weight.dtype) @ self.weight).float()


def _through_experts(
    grad: Tensor, x: Tensor, weights: Tensor, gate_up: _Gathered, down: _Gathered, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradients of each row's token and routing weight. The activations were not kept, and are computed again."""
    steps, scales = gate_up.rounded(x)
    gate, up = ((steps @ gate_up.weight.mT) * scales * gate_up.scale).chunk(2, -1)
    active = ACTIVATIONS[activation](gate)
    steps, scales = down.rounded((active * up).to(x.dtype))
    d_smoothed = down.backward(grad)
    d_inner = d_smoothed * down.smooth * weights[..., None]
    d_gate_up = torch.cat((_DERIVATIVES[activation](d_inner * up, gate), d_inner * active), -1)
    return gate_up.backward(d_gate_up) * gate_up.smooth, (d_smoothed * steps * scales).sum(-1)


def gradients(call: ExpertsCall) -> tuple[Tensor, Tensor]:
    grad, x, ids, weights = call.grad, call.x, call.ids, call.weights
    assert grad is not None
    if not ids.numel():
        return x.new_zeros(x.shape), weights.new_zeros(weights.shape)
    projections, activation = call.projections(), call.activation
    experts, hidden, intermediate = projections[1].weight.shape
    unused = (ids < 0) | (ids >= experts)
    owners, slots, rows = _sort_into_blocks(ids.masked_fill(unused, 0).flatten().long(), experts)
    dtype = torch.float32 if x.is_cpu or x.dtype == torch.float32 else torch.bfloat16  # fp16 would overflow.
    d_x = x.new_empty((*slots.shape, hidden), dtype=dtype)
    d_weights, flat_weights = x.new_empty(slots.shape, dtype=torch.float32), weights.flatten()
    step = max(1, _VALUES_A_STEP // (3 * hidden * intermediate + 4 * slots.shape[1] * (hidden + 2 * intermediate)))
    with torch.autocast(x.device.type, enabled=False):
        for run in (slice(first, first + step) for first in range(0, len(owners), step)):
            tokens = slots[run] // ids.shape[1]
            gate_up, down = (_Gathered(projection, owners[run], dtype) for projection in projections)
            d_x[run], d_weights[run] = _through_experts(
                grad[tokens], x[tokens], flat_weights[slots[run]], gate_up, down, activation
            )
    rows = rows.view(ids.shape)
    d_x = d_x.flatten(0, 1)[rows].masked_fill_(unused[..., None], 0).sum(1, dtype=torch.float32)
    return d_x.to(x.dtype), d_weights.flatten()[rows].masked_fill_(unused, 0).to(weights.dtype)
