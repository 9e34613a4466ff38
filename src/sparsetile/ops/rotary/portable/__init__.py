"""Rotary embedding in Triton, for sm80 and later. This module imports without Triton, and the kernel loads later."""

from typing import Any

from torch import Tensor

from sparsetile.ops.rotary.call import BAD_POSITION, BAD_STARTS, Call
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.scalars import power_of_two
from sparsetile.runtime.triton_support import unsupported_tensor

_MAX_HEAD_DIM = 1024
_TILE = 4096  # elements for each program
_VECTOR = 8


def plan(spec: Call) -> Plan | str:
    if refusal := _unsupported(spec):
        return refusal
    steps = Steps(spec)
    out = steps.empty(spec.x.shape, spec.x.dtype)
    _launch(steps, spec, out)
    return steps.returning(out)


def plan_in_place(spec: Call) -> Plan | str:
    if refusal := _unsupported(spec):
        return refusal
    steps = Steps(spec)
    _launch(steps, spec, spec.x)
    return steps.returning()


def _unsupported(spec: Call) -> str | None:
    for tensor in (spec.x, spec.cos, spec.sin):
        if refusal := unsupported_tensor(tensor, spec.backend):
            return refusal
    if spec.x.shape[-1] > _MAX_HEAD_DIM:
        return f"head dims above {_MAX_HEAD_DIM}"
    if spec.x.numel() >= 2**31 * spec.x.shape[-1]:
        return "2^31 rows or more"
    return None if spec.cos.shape[1] else "tables without columns"


def _padded(count: int) -> int:
    return count and power_of_two(count)


def _outer_strides(tensor: Tensor) -> list[int]:
    """A dimension of size 1 may have any stride, which must not select another kernel."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)]


def _launch(steps: Steps, spec: Call, out: Tensor) -> None:
    from sparsetile.ops.rotary.portable.kernel import Config, Operand, Tokens, sparsetile_rotary
    from sparsetile.runtime.triton_launch import TritonKernel, unspecialized

    def operands(tensors: tuple[Tensor, Tensor], rank: int) -> tuple[list[Any], int]:
        strides = [([0] * rank + _outer_strides(tensor))[-rank:] for tensor in tensors]
        unit = 1 if any(stride % _VECTOR for own in strides for stride in own) else _VECTOR
        return [
            Operand(tensor, unspecialized(*[stride // unit for stride in own]), None if last == 1 else last)
            for tensor, own, last in zip(tensors, strides, [tensor.stride(-1) for tensor in tensors], strict=True)
        ], unit

    if not spec.x.numel():
        return
    (length, heads, dim), (positions, pairs) = spec.x.shape[-3:], spec.cos.shape
    data, unit = operands((spec.x, out), 3)
    tables, table_unit = operands((spec.cos, spec.sin), 1)
    tile_heads = min(_padded(heads), 8, _TILE // _padded(dim))
    config = Config(
        tokens=min(_TILE // (tile_heads * _padded(dim)), 16),
        heads=tile_heads,
        pairs=pairs,
        padded_pairs=_padded(pairs),
        rest=dim - 2 * pairs,
        padded_rest=_padded(dim - 2 * pairs),
        unit=unit,
        table_unit=table_unit,
        interleaved=spec.interleaved,
        in_place=out is spec.x,
    )
    count = spec.x.numel() // (heads * dim)
    sequences = spec.x.shape[0] if spec.cu_seqlens is None else spec.cu_seqlens.shape[0] - 1
    sizes = unspecialized(count, length, sequences, spec.offset, positions)
    tokens = Tokens(steps.contiguous(spec.offsets), steps.contiguous(spec.cu_seqlens), sizes)
    flags = [fault.flag(steps.device) for fault in (BAD_POSITION, BAD_STARTS)]
    arguments = *data, *tables, tokens, unspecialized(heads), -1.0 if spec.conjugate else 1.0, *flags, config
    steps.launch(TritonKernel(sparsetile_rotary), -(-count // config.tokens) * -(-heads // tile_heads), arguments)
