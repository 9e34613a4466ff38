"""Softmax in PyTorch, for any device. It works on a few rows at a time, so its fp32 temporaries stay small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsetile.ops.softmax.call import Call, apart_from
from sparsetile.runtime.plan import Plan, eagerly

_CPU_PIECE = 2**18  # elements; a piece's temporaries stay in the cache
_DEVICE_PIECE = 2**25

Index = tuple[int | slice, ...]


def plan(spec: Call) -> Plan:
    return eagerly(_run, spec)


def _run(call: Call) -> Tensor | None:
    x = call.x
    if call.inplace:
        probs, mask = (None if other is None else apart_from(x, other) for other in (call.probs, call.mask))
        call = call._replace(probs=probs, mask=mask)
    out = x if call.inplace else x.new_empty(x.shape)
    if x.numel():
        _fill(call, out)
    return None if call.inplace else out


def _fill(call: Call, out: Tensor) -> None:
    x, shape = call.x, call.x.shape
    mask = None if call.mask is None else call.mask.view(call.mask_shape).expand(shape)
    ends = None
    if call.causal_offset is not None:
        ends = torch.arange(call.queries, device=x.device) + (call.causal_offset + 1)
        ends = ends[:, None].expand(*shape[:-1], 1) if x.dim() > 1 else ends
    for at in _pieces(shape, _CPU_PIECE if x.is_cpu else _DEVICE_PIECE):
        if call.probs is None:
            out[at] = _forward(
                x[at], None if mask is None else mask[at], None if ends is None else ends[at], call.scale
            )
        else:
            out[at] = _backward(x[at], call.probs[at], call.scale)


def _pieces(shape: torch.Size, limit: int) -> Iterator[Index]:
    """Indices that cover a tensor with whole rows, at most `limit` elements at a time or else one row."""
    inner = shape[1:].numel()
    if len(shape) == 1:
        yield (slice(None),)
    elif inner <= limit:
        step = limit // inner
        yield from ((slice(first, first + step),) for first in range(0, shape[0], step))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in _pieces(shape[1:], limit))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _forward(x: Tensor, mask: Tensor | None, ends: Tensor | None, scale: float) -> Tensor:
    """`ends` holds each row's first column that causality hides."""
    scores = _widened(x) * scale
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    if ends is not None:
        scores.masked_fill_(torch.arange(x.shape[-1], device=x.device) >= ends, -torch.inf)
    probs, empty = scores.softmax(-1), scores.amax(-1, keepdim=True).isneginf()
    return probs if x.is_cpu and not empty.any() else probs.masked_fill_(empty, 0)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _where_visible(grad: Tensor, probs: Tensor) -> Tensor:
    return _widened(grad).masked_fill(probs == 0, 0)


def _backward(grad: Tensor, probs: Tensor, scale: float) -> Tensor:
    grad, probs = _widened(grad), _widened(probs)
    if not (grad.is_cpu and grad.sum().isfinite()):  # Looking is cheaper than masking, but would wait for a GPU.
        grad = _where_visible(grad, probs)
    return (grad - _row_dots(grad, probs)).mul_(probs).mul_(scale)


def probs_gradient(outer: Tensor, grad: Tensor, probs: Tensor, scale: float) -> Tensor:
    """The gradient of `softmax_backward(grad, probs)` for probs, given `outer`, the gradient for its result."""
    outer, grad, wide = _where_visible(outer, probs), _where_visible(grad, probs), _widened(probs)
    return (scale * (outer * (grad - _row_dots(grad, wide)) - grad * _row_dots(outer, wide))).to(probs.dtype)
