"""Chooses how a call's rows are cut up and read, and launches a kernel."""

import functools
from typing import NamedTuple

from torch import Tensor

from sparsetile.ops.softmax.call import Call, Sizes, merge_rows, safe_inputs
from sparsetile.ops.softmax.portable import kernels
from sparsetile.ops.softmax.portable.kernels import Configuration, Operand
from sparsetile.runtime.form import broadcast_strides
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.scalars import power_of_two
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized

_VECTOR = 8  # elements
_WIDEST_HELD = 16384
_NO_MASK = Operand(None, None, None)


class Tiling(NamedTuple):
    """A program takes `rows` rows, `columns` at a time. Wider rows are read twice."""

    rows: int
    columns: int
    warps: int


@functools.cache
def tiling_for(columns: int, aligned: bool) -> Tiling:
    """`columns` is the width, rounded up to a power of two. Aligned rows are whole vectors."""
    if columns > _WIDEST_HELD:
        return Tiling(1, 8192, 16)
    if not aligned:  # With several warps and several rows, each thread would keep the offsets and edges of many.
        return Tiling(max(1, 512 // columns), columns, max(1, columns // 1024))
    return Tiling(max(1, 2048 // columns), columns, max(4, columns // 1024))


def _has_vectors(tensor: Tensor, strides: Sizes, row_strides: Sizes, like: Sizes) -> bool:
    """Whether each row lies in whole vectors wherever that of a tensor with the row strides `like` does."""
    in_step = all((own - other) % _VECTOR == 0 for own, other in zip(row_strides, like, strict=True))
    return in_step and strides[-1] == 1 and tensor.data_ptr() % 16 == 0


def launch(spec: Call) -> Plan:
    steps = Steps(spec)
    out = spec.x if spec.inplace else steps.empty(spec.x.shape, spec.x.dtype)
    if out.numel():
        _launch(steps, safe_inputs(steps, spec), out)
    return steps.returning() if spec.inplace else steps.returning(out)


def _launch(steps: Steps, spec: Call, out: Tensor) -> None:
    data = [out, spec.x] if spec.probs is None else [out, spec.x, spec.probs]
    tensors, strides = data, [broadcast_strides(tensor) for tensor in data]
    if spec.mask is not None:
        tensors, strides = [*data, spec.mask], [*strides, spec.mask_strides]
    rows, width = merge_rows(out.shape, *strides), out.shape[-1]
    layouts = list(zip(tensors, strides, rows.strides, strict=True))
    fits = [_has_vectors(*layout, rows.strides[0]) for layout in layouts]
    ragged = any(size % _VECTOR for size in (width, *rows.strides[0]))
    vectors = all(fits[: len(data)]) and not (ragged and width <= 128)  # A short ragged row would be mostly edges.
    tiling = tiling_for(power_of_two(max(width, 16)), vectors and not ragged)
    configuration = Configuration(
        rows=tiling.rows,
        columns=tiling.columns,
        streamed=width > tiling.columns,
        vector=_VECTOR if vectors else 1,
        mask_vector=_VECTOR if vectors and fits[-1] else 1,
        edges=vectors and ragged,
        causal=spec.causal_offset is not None,
    )
    operands = [Operand(t, unspecialized(*merged), None if own[-1] == 1 else own[-1]) for t, own, merged in layouts]
    count = out.numel() // width
    sizes = unspecialized(count, width, spec.queries, spec.queries + (spec.causal_offset or 0))
    kernel = kernels.sparsetile_softmax_forward if spec.probs is None else kernels.sparsetile_softmax_backward
    arguments = (*[*operands, _NO_MASK][:3], unspecialized(*rows.sizes), sizes, spec.scale, configuration)
    steps.launch(TritonKernel(kernel, tiling.warps), -(-count // tiling.rows), arguments)
