"""What the Hopper kernels take, and which of them runs a call. Every choice is a pure function of the call."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.softmax.call import Call, unsupported_size
from sparsetile.ops.softmax.layout import Rows, broadcast_strides, merge_rows
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.kernel import Kernel

VECTOR_BYTES = 16
MAX_VECTORS = 32768  # in a row: what the registers of a cluster of 8 blocks hold
MASK_DIMS = 3


def unsupported(call: Call) -> str | None:
    x = call.x
    if place := driver.off_hopper(x):
        return place
    problem = compiler.unavailable()
    return unsupported_arguments(call) or (problem and f"this installation: {problem}")


def unsupported_arguments(call: Call) -> str | None:
    x = call.x
    if x.dtype == torch.float64:
        return "float64"
    if x.shape[-1] * x.element_size() > MAX_VECTORS * VECTOR_BYTES:
        return f"rows of more than {MAX_VECTORS * VECTOR_BYTES // x.element_size():,} columns in {x.dtype}"
    # Forced, the back end copies these. Otherwise the portable one reads them as they lie.
    if call.backend != "hopper" and not (is_packed(x) and (call.probs is None or is_packed(call.probs))):
        return "tensors that are not contiguous and aligned to 16 bytes, without copying them"
    return unsupported_size(x) or (None if call.mask is None else _unsupported_mask(call.mask, x))


def _unsupported_mask(mask: Tensor, x: Tensor) -> str | None:
    if mask.dtype not in (torch.bool, torch.float32, x.dtype):
        return f"a {mask.dtype} mask for {x.dtype} inputs"
    if x.shape[-1] > 1 and broadcast_strides(mask, x.dim())[-1] != 1:
        return "a mask whose last dimension is broadcast or strided"
    if x.dim() > MASK_DIMS + 1 and len(mask_rows(mask, x).sizes) > MASK_DIMS:
        return f"a mask whose leading dimensions do not merge into {MASK_DIMS}"
    return None


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0


def mask_rows(mask: Tensor, x: Tensor) -> Rows:
    return merge_rows(x.shape, broadcast_strides(mask, x.dim()))


class Team(NamedTuple):
    """The threads that hold one row: `lanes` in each of `cluster` blocks, with `vectors` vectors each."""

    lanes: int
    vectors: int
    cluster: int
    threads: int  # in a block. Teams of a warp or less share one; a larger team has its blocks to itself.
    registers: int  # the most for a thread

    def blocks(self, rows: int) -> int:
        return -(-rows // (self.threads // self.lanes)) * self.cluster


@functools.cache
def team_for(capacity: int) -> Team:
    """The team for rows of up to `capacity` vectors, a power of two."""
    vectors = 1 if capacity <= 4 else 2 if capacity <= 16 else 4 if capacity <= 1024 else 8
    members = max(4, capacity // vectors)
    cluster = min(8, max(1, members // 256))
    lanes = members // cluster
    return Team(lanes, vectors, cluster, 128 if lanes <= 32 else lanes, 128 if vectors == 8 else 80)


class Variant(NamedTuple):
    """With the team, the kernels' macros. The exact width, the scale and causality are not among them."""

    backward: bool
    dtype: torch.dtype
    mask_bytes: int  # of an entry: 1 for bool, 0 without a mask
    aligned: bool  # every row, of the mask too, is whole vectors


@functools.cache
def kernel_for(variant: Variant, team: Team) -> Kernel:
    defines = (
        ("BF16", variant.dtype == torch.bfloat16),
        ("BYTES", variant.dtype.itemsize),
        ("MASK_BYTES", variant.mask_bytes),
        ("ALIGNED", variant.aligned),
        *((name.upper(), value) for name, value in team._asdict().items()),
    )
    name = "backward" if variant.backward else "forward"
    program = compiler.Program(Path(__file__).with_name(f"{name}.cu"), defines)
    return Kernel(program, f"sparsetile_softmax_{name}", team.threads)
