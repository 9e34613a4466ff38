"""Smooth-quant and the layer in PyTorch, for any device."""

import torch
from torch import Tensor

from sparsetile.ops.moe.call import SMALLEST_SCALE, ExpertsCall, Projection, QuantCall
from sparsetile.runtime.numerics import ACTIVATIONS, LARGEST

_VALUES_A_STEP = {"cpu": 2**18}  # Temporaries of this size stay in the cache.
_VALUES_A_STEP_ELSEWHERE = 2**26


def quantize_rows(y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each fp32 row of y in `dtype`, and its scale."""
    scales = y.abs().amax(-1) / LARGEST[dtype]
    scales = scales.masked_fill(scales < SMALLEST_SCALE, 0.0)
    usable = (scales > 0) & scales.isfinite()
    steps = (y / scales[..., None]).masked_fill_(~usable[..., None], 0.0)
    return (steps.round_() if dtype == torch.int8 else steps).to(dtype), scales


def smoothquant(call: QuantCall) -> tuple[Tensor, ...]:
    if call.q is not None and call.scales is not None:
        _fill(call, call.q, call.scales)
        return ()
    x, rows = call.x, call.ids.numel()
    results = x.new_empty((rows, x.shape[1]), dtype=call.dtype), x.new_empty(rows, dtype=torch.float32)
    _fill(call, *results)
    return results


def _fill(call: QuantCall, q: Tensor, scales: Tensor) -> None:
    x, ids, (tokens, hidden) = call.x, call.ids, call.x.shape
    if not call.smooth.numel():
        q.zero_()
        scales.zero_()
        return
    smooth = call.smooth.reshape(-1, hidden)
    step = max(1, _VALUES_A_STEP.get(x.device.type, _VALUES_A_STEP_ELSEWHERE) // hidden)
    for first in range(0, tokens, step):
        rows = x[first : first + step].float()
        for slot, experts in enumerate(ids[first : first + step].T):
            clamped = experts.clamp(0, len(smooth) - 1)
            y = (rows * smooth[clamped]).masked_fill_((clamped != experts)[:, None], 0.0)
            place = slice(slot * tokens + first, slot * tokens + first + len(rows))
            q[place], scales[place] = quantize_rows(y, q.dtype)


def _project(x: Tensor, projection: Projection, expert: int) -> Tensor:
    weight, scale, smooth = (tensor[expert] for tensor in projection)
    q, scales = quantize_rows(x.float() * smooth, weight.dtype)
    return (q.float() @ weight.float().T) * scales[:, None] * scale


def experts(call: ExpertsCall) -> Tensor:
    """Rounds to x's dtype where the kernels do. Reads the ids on the host."""
    x, topk, (gate_up, down) = call.x, call.ids.shape[1], call.projections()
    ids, weights = call.ids.flatten(), call.weights.flatten().float()
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    with torch.autocast(x.device.type, enabled=False):
        for expert in ids[(ids >= 0) & (ids < len(down.weight))].unique().tolist():
            slots = (ids == expert).nonzero()[:, 0]
            gate, up = _project(x[slots // topk], gate_up, expert).chunk(2, -1)
            inner = (ACTIVATIONS[call.activation](gate) * up).to(x.dtype)
            out.index_add_(0, slots // topk, _project(inner, down, expert).to(x.dtype) * weights[slots, None])
    return out.to(x.dtype)
