"""Fills in the kernels' parameters, and starts them."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.softmax.call import Call
from sparsetile.ops.softmax.hopper import configuration
from sparsetile.ops.softmax.hopper.configuration import MASK_DIMS, VECTOR_BYTES, Variant, is_packed
from sparsetile.ops.softmax.layout import Rows, power_of_two
from sparsetile.runtime.parameters import address

_NO_MASK = Rows((1,), ((0,),))


def _packed(tensor: Tensor) -> Tensor:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _reciprocal(divisor: int) -> int:
    """What `divide` in row.cuh multiplies by."""
    return -(-(2**63) // divisor)


@functools.lru_cache(1024)
def _mask_parameters(rows: Rows) -> dict[str, int]:
    inner, middle, _ = (*rows.sizes, 1, 1)[:MASK_DIMS]
    strides = (*rows.strides[0], 0, 0)[:MASK_DIMS]
    return {
        "inner": inner,
        "middle": middle,
        "per_inner": _reciprocal(inner),
        "per_middle": _reciprocal(middle),
        **dict(zip(("inner_stride", "middle_stride", "outer_stride"), strides, strict=True)),
    }


def run(call: Call, out: Tensor) -> None:
    x, mask, width = _packed(call.x), call.mask, out.shape[-1]
    probs = None if call.probs is None else _packed(call.probs)
    target = out if is_packed(out) else x  # In place on a strided tensor: in place on its copy.
    rows, vector = out.numel() // width, VECTOR_BYTES // x.element_size()
    mask_rows = _NO_MASK if mask is None else configuration.mask_rows(mask, x)
    aligned = address(mask) % VECTOR_BYTES == 0 and not any(size % vector for size in (width, *mask_rows.strides[0]))
    variant = Variant(probs is not None, x.dtype, 0 if mask is None else mask.element_size(), aligned)
    team = configuration.team_for(power_of_two(width // vector))
    values: dict[str, Any] = {
        "out": address(target),
        "x": address(x),
        "probs": address(probs),
        "mask": address(mask),
        "rows": rows,
        "width": width,
        "scale": call.scale,
        "queries": call.queries,
        "per_query": _reciprocal(call.queries),
        "causal_offset": width if call.causal_offset is None else call.causal_offset,
        **_mask_parameters(mask_rows),
    }
    configuration.kernel_for(variant, team).launch(x.get_device(), team.blocks(rows), values)
    if target is not out:
        out.copy_(target)
