"""Each mask in one small CUDA kernel, for any GPU."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.mask_building.call import (
    BAD_BASE,
    BAD_COUNTS,
    BAD_INDICES,
    BAD_NUMBERS,
    BAD_PLANE,
    BAD_STREAMING,
    Indices,
    Numbers,
    Patterns,
    Ranges,
)
from sparsetile.runtime import compiler
from sparsetile.runtime.backends import OtherDevice
from sparsetile.runtime.faults import Fault
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.tensors import INDICES

_THREADS = 256
_ROWS_IN_BLOCK = _THREADS // 32
_ENTRIES_IN_SHARE = 16384  # Of a plane, for one thread block: four runs of 16 for each thread.
_MAX_COUNT = 2**30  # Of rows, of a row's entries, or of a head pattern's. The kernels count them in 32 bits.
_BITS_OF_ONE = {
    torch.float16: 0x3C00,
    torch.bfloat16: 0x3F80,
    torch.float32: 0x3F80_0000,
    torch.float64: 0x3FF0_0000_0000_0000,
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 1),
}


def _kernel(name: str) -> Kernel:
    return Kernel(compiler.Program(Path(__file__).with_name(f"{name}.cu")), f"sparsetile_{name}", _THREADS)


KERNELS = _FROM_DENSE, _FROM_INDICES, _FROM_RANGES, _HEAD_PATTERNS = (
    _kernel("mask_from_dense"),
    _kernel("mask_from_indices"),
    _kernel("mask_from_ranges"),
    _kernel("head_patterns"),
)


def _unsupported(first: Tensor, *counts: int) -> str | None:
    if not first.is_cuda or torch.version.hip:
        return OtherDevice("devices other than NVIDIA's GPUs")
    if not all(0 < count <= _MAX_COUNT for count in counts):
        return "masks that are empty, or have more than 2**30 rows or entries"
    reason = compiler.unavailable()
    return reason and f"running without NVRTC ({reason})"


def _unsupported_numbers(numbers: Tensor) -> str | None:
    refusal = _unsupported(numbers, math.prod(numbers.shape[:-1]), numbers.shape[-1])
    return refusal or (None if numbers.dtype in _BITS_OF_ONE else f"masks of {numbers.dtype}")


def _as_bytes(steps: Steps, numbers: Tensor, fault: Fault) -> Tensor:
    keep, rows, size = steps.empty(numbers.shape, torch.uint8), math.prod(numbers.shape[:-1]), numbers.element_size()
    arguments = {
        "numbers": steps.contiguous(numbers),
        "keep": keep,
        "bad_numbers": fault.flag(steps.device),
        "one": _BITS_OF_ONE[numbers.dtype],
        "negative_zero": 2 ** (8 * size - 1) if numbers.dtype.is_floating_point else 0,
        "number_bytes": size,
        "rows": rows,
        "cols": numbers.shape[-1],
    }
    steps.launch(_FROM_DENSE, math.ceil(rows / _ROWS_IN_BLOCK), arguments)
    return keep


def plan_numbers(spec: Numbers) -> Plan | str:
    if refusal := _unsupported_numbers(spec.keep):
        return refusal
    steps = Steps(spec)
    return steps.returning(_as_bytes(steps, spec.keep, BAD_NUMBERS))


def _integers(steps: Steps, name: str, form: Tensor | None) -> dict[str, Any]:
    """The fields of a contiguous array of int32 or int64."""
    if form is not None and form.dtype not in INDICES:
        form = steps.make(form.shape, torch.int64, lambda tensor: tensor.long().contiguous(), form)
    return {name: steps.contiguous(form), f"wide_{name}": form is not None and form.dtype == torch.int64}


def plan_indices(spec: Indices) -> Plan | str:
    rows, width = math.prod(spec.indices.shape[:-1]), spec.indices.shape[-1]
    if refusal := _unsupported(spec.indices, rows, width):
        return refusal
    if spec.listed:
        return "sorting the lists of a long mask"
    steps = Steps(spec)
    keep = steps.empty(spec.mask_shape, torch.uint8)
    arguments = _integers(steps, "indices", spec.indices) | _integers(steps, "counts", spec.counts)
    arguments |= {"bad_indices": BAD_INDICES.flag(steps.device), "bad_counts": BAD_COUNTS.flag(steps.device)}
    arguments |= {"keep": keep, "rows": rows, "width": width, "cols": spec.key_blocks}
    steps.launch(_FROM_INDICES, math.ceil(rows / _ROWS_IN_BLOCK), arguments)
    return steps.returning(keep)


def plan_ranges(spec: Ranges) -> Plan | str:
    lines, groups = math.prod(spec.starts.shape[:3]), spec.shapes[1][3]
    if refusal := _unsupported(spec.starts, lines * groups):
        return refusal
    steps = Steps(spec)
    ranges, bounds = (steps.empty(shape, torch.int32) for shape in spec.shapes)
    arguments = _integers(steps, "starts", spec.starts) | _integers(steps, "ends", spec.ends)
    arguments |= {"ranges": ranges, "bounds": bounds, "lines": lines, "groups": groups}
    arguments |= {"queries": spec.starts.shape[3], "keys": spec.keys}
    steps.launch(_FROM_RANGES, math.ceil(lines * groups / _ROWS_IN_BLOCK), arguments)
    return steps.returning(ranges, bounds)


def plan_patterns(spec: Patterns) -> Plan | str:
    base = spec.base if spec.planes else None
    sequences, entries = (spec.cu_seqlens_q.shape[0] - 1, spec.rows * spec.cols) if spec.has_blocks else (1, 1)
    shares = entries // _ENTRIES_IN_SHARE + 1
    blocks, numeric = sequences * spec.heads * shares, base is not None and base.dtype != torch.bool
    if refusal := _unsupported(spec.types, blocks, entries):
        return refusal
    if base is not None and numeric and (refusal := _unsupported_numbers(base)):
        return refusal
    steps = Steps(spec)
    keep, lefts, sinks = (steps.empty(*result) for result in spec.results)
    strides = (0, 0)
    if base is not None:
        if numeric:
            base = _as_bytes(steps, base, BAD_BASE)
        elif base.stride()[2:] != (spec.cols, 1):
            base = steps.contiguous(base)
        strides = base.stride(0) * (base.shape[0] > 1), base.stride(1)
    arguments = {
        "base": base,
        "keep": keep if spec.has_blocks else None,
        "lefts": lefts if spec.has_windows else None,
        "sinks": sinks,
        "bad_plane": BAD_PLANE.flag(steps.device),
        "bad_streaming": BAD_STREAMING.flag(steps.device),
        "base_batch_stride": strides[0],
        "base_plane_stride": strides[1],
        "shares": shares,
    }
    arguments |= {name: getattr(spec, name) for name in ("heads", "planes", "rows", "cols", "causal")}
    for name in ("types", "streaming", "cu_seqlens_q", "cu_seqlens_k"):
        arguments |= _integers(steps, name, getattr(spec, name))
    steps.launch(_HEAD_PATTERNS, blocks, arguments)
    return steps.returning(keep, lefts, sinks)
