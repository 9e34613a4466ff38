"""The descriptions of a call of `moe_smoothquant` and of the layer, and their checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.runtime.numerics import LARGEST
from sparsetile.runtime.scalars import check_int
from sparsetile.runtime.tensors import FLOATS, INDICES, check_tensor, check_writable

MAX_SLOTS = 2**30
"""Of tokens times top-k. Slot numbers then stay within 32 bits."""

SMALLEST_SCALE = 2.0**-126
"""A row whose scale would be subnormal counts as a zero row: its reciprocal could overflow."""


class QuantCall(NamedTuple):
    x: Tensor  # (tokens, hidden)
    smooth: Tensor  # (experts, hidden), or flat
    ids: Tensor  # (tokens, topk)
    q: Tensor | None  # (topk * tokens, hidden), from `out`
    scales: Tensor | None  # (topk * tokens,), from `out`
    dtype: torch.dtype
    backend: str

    def experts(self) -> int:
        return self.smooth.shape[0] // (max(self.x.shape[1], 1) if self.smooth.dim() == 1 else 1)


class Projection(NamedTuple):
    """Every expert's matrix. In floats it is `weight * scale[..., None] * smooth[:, None]`."""

    weight: Tensor  # (experts, outputs, inputs)
    scale: Tensor  # (experts, outputs)
    smooth: Tensor  # (experts, inputs)


class ExpertsCall(NamedTuple):
    """x is `(tokens, hidden)`, and `ids` and `weights` are `(tokens, topk)`. In `gate_up` the gate comes first."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up_weight: Tensor
    gate_up_scale: Tensor
    gate_up_smooth: Tensor
    down_weight: Tensor
    down_scale: Tensor
    down_smooth: Tensor
    grad: Tensor | None  # of the result, in the backward pass
    activation: str
    backend: str

    def projections(self) -> tuple[Projection, Projection]:
        gate_up = Projection(self.gate_up_weight, self.gate_up_scale, self.gate_up_smooth)
        return gate_up, Projection(self.down_weight, self.down_scale, self.down_smooth)


def check_quantized_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in LARGEST:
        raise TypeError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype!r}")


def check_routed(x: Tensor, topk_ids: Tensor, hidden: int | None = None) -> None:
    """Tokens `(T, hidden)` and the experts that each goes to."""
    check_tensor("x", x, FLOATS)
    check_tensor("topk_ids", topk_ids, INDICES, x.device)
    if x.dim() != 2 or (hidden is not None and x.shape[1] != hidden):
        raise ValueError(f"x must have shape (tokens, {hidden or 'hidden'}), got {tuple(x.shape)}")
    if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0]:
        raise ValueError(f"topk_ids must have shape ({x.shape[0]}, top-k), got {tuple(topk_ids.shape)}")
    if topk_ids.numel() > MAX_SLOTS:
        raise ValueError(f"topk_ids may have at most {MAX_SLOTS} entries, got {topk_ids.numel()}; split the tokens")


def check_smoothquant(call: QuantCall) -> QuantCall:
    x, smooth, ids, q, scales, dtype, _ = call
    check_routed(x, ids)
    check_quantized_dtype(dtype)
    check_tensor("smooth", smooth, (torch.float32,), x.device)
    rows, hidden, shape = ids.numel(), x.shape[1], tuple(smooth.shape)
    if not shape or shape not in ((shape[0], hidden), (call.experts() * hidden,)):
        raise ValueError(f"smooth must have shape (experts, {hidden}) or (experts * {hidden},), got {shape}")
    if q is not None or scales is not None:
        for name, tensor, kind, expected in (
            ("q", q, dtype, (rows, hidden)),
            ("scales", scales, torch.float32, (rows,)),
        ):
            _check_exactly(f"out's {name}", tensor, kind, expected, x.device)
            check_writable(f"out's {name}", tensor)  # type: ignore[arg-type]
    return call


def check_experts(call: ExpertsCall) -> ExpertsCall:
    x, ids, weights, weight = call.x, call.ids, call.weights, call.down_weight
    experts, hidden, intermediate = weight.shape
    check_routed(x, ids, hidden)
    check_tensor("topk_weights", weights, FLOATS, x.device)
    if weights.shape != ids.shape:
        raise ValueError(f"topk_weights must have topk_ids' shape {tuple(ids.shape)}, got {tuple(weights.shape)}")
    if x.device != weight.device:
        raise ValueError(f"x must be on {weight.device} like the layer, got {x.device}")
    check_quantized_dtype(weight.dtype)
    sizes = ("gate_up", 2 * intermediate, hidden), ("down", hidden, intermediate)
    for (name, outputs, inputs), projection in zip(sizes, call.projections(), strict=True):
        _check_exactly(f"{name}_weight", projection.weight, weight.dtype, (experts, outputs, inputs), x.device)
        _check_exactly(f"{name}_scale", projection.scale, torch.float32, (experts, outputs), x.device)
        _check_exactly(f"{name}_smooth", projection.smooth, torch.float32, (experts, inputs), x.device)
    return call


def _check_exactly(name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor(name, tensor, (dtype,), device)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_size(name: str, size: int) -> int:
    if (size := check_int(name, size)) < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return size


def check_float_weights(gate_up: Tensor, down: Tensor) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check_tensor(name, weight, FLOATS)
    if down.dim() != 3:
        raise ValueError(f"down must have shape (experts, hidden, intermediate), got {tuple(down.shape)}")
    shape = (len(down), 2 * down.shape[2], down.shape[1])
    if gate_up.shape != shape:
        raise ValueError(
            f"gate_up must have shape {shape}, which is (experts, 2 * intermediate, hidden) for a down of shape "
            f"{tuple(down.shape)}; got {tuple(gate_up.shape)}"
        )
    if gate_up.device != down.device:
        raise ValueError(f"gate_up must be on {down.device} like down, got {gate_up.device}")
    for name, weight in (("gate_up", gate_up), ("down", down)):
        for expert, matrix in enumerate(weight):
            if not matrix.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinite values in expert {expert}")
