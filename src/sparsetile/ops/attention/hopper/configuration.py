"""What the Hopper kernels take, and which of them runs a call. Every choice is a pure function of the call."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from sparsetile.ops.attention.call import Call
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.kernel import Kernel

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SHARED_BYTES = 227 * 1024

_THREE_WARPGROUPS_FROM = 1536  # queries


def unsupported(call: Call) -> str | None:
    q = call.q
    if place := driver.off_hopper(q):
        return place
    if q.dtype not in _PRECISIONS:
        return f"{q.dtype} inputs"
    if call.precision != _PRECISIONS[q.dtype]:
        return f"precision {call.precision!r} for {q.dtype} inputs"
    for dim in (q.shape[-1], call.v.shape[-1]):
        if dim > 128 or dim % 8:
            return f"head dim {dim} (it takes multiples of 8 up to 128)"
    if call.block_q % 64 or call.block_k % 64:
        return f"blocks of {call.block_q} x {call.block_k} (it takes multiples of 64)"
    if call.bias is not None:
        return "bias"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


class Variant(NamedTuple):
    """The kernels' macros. Masks, windows and packing are not among them, so they never cause a compilation."""

    bf16: bool
    head_dim: int
    tile: int
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False

    @staticmethod
    def of(call: Call) -> "Variant":
        return Variant(
            call.q.dtype == torch.bfloat16,
            64 if call.q.shape[-1] <= 64 and call.v.shape[-1] <= 64 else 128,
            64 if call.block_q % 128 or call.block_k % 128 else 128,
            call.softcap > 0,
            call.alibi_slopes is not None,
            call.dropout > 0,
        )

    @staticmethod
    def for_forward(call: Call) -> "Variant":
        """At head dim 64 a third warpgroup hides the softmax better, once sequences are long enough for its tiles."""
        variant = Variant.of(call)
        plain = variant == Variant(variant.bf16, 64, 128) and call.keep is None and call.left < 0 and call.lefts is None
        queries = call.q.shape[-3] // (call.batch if call.packed else 1)
        # Under a causal mask the wider tiles also waste more on the diagonal.
        long = queries >= _THREE_WARPGROUPS_FROM * (1 if call.right < 0 else 2)
        return variant._replace(tile=192) if plain and long else variant

    @property
    def key_step(self) -> int:
        """KEY_STEP in query_tiles.cuh."""
        return min(self.tile, 128)

    @property
    def query_step(self) -> int:
        """QUERY_STEP in problem.cuh."""
        return self.tile if self.head_dim == 64 and not self.softcap else 64

    @property
    def can_fuse(self) -> bool:
        """The fused backward kernel gives each of its two warpgroups a square of 64 of a step's dQ."""
        return self.tile == 128 and self.query_step * self.head_dim == 2 * 64 * 64


def _program(source: str, variant: Variant, **more: int) -> compiler.Program:
    defines = tuple((name.upper(), value) for name, value in (variant._asdict() | more).items())
    return compiler.Program(Path(__file__).with_name(source), defines)


@functools.cache
def persistent_kernel(job: str, variant: Variant, fused: bool = False) -> Kernel:
    """`job` is "forward", "query_gradients" or "key_gradients"."""
    threads = 512 if variant.tile == 192 else 384
    return Kernel(_program(f"{job}.cu", variant, fused=fused), f"sparsetile_attention_{job}", threads, _SHARED_BYTES)


@functools.cache
def dq_sums_kernel(job: str, variant: Variant) -> Kernel:
    """`job` is "clear_dq" or "round_dq"."""
    program = _program("dq_sums.cu", Variant(variant.bf16, variant.head_dim, variant.tile))
    return Kernel(program, f"sparsetile_attention_{job}", 256)


@functools.cache
def choosing_kernel() -> Kernel:
    program = _program("choose_backward.cu", Variant(False, 128, 128))
    return Kernel(program, "sparsetile_attention_choose_backward", 1024)


def fusing_keys(variant: Variant) -> int:
    """How many keys a query must see, on average, for the fused backward pass to be the faster one.

    It needs five matrix products where two kernels need seven, and draws dropout's mask once, but pays for clearing and
    rounding dQ's sums.
    """
    return 4 * variant.head_dim + (0 if variant.dropout else 512)


def may_fuse(call: Call, variant: Variant) -> bool:
    """Whether the fused backward pass can be the faster one. With a block mask, the GPU has the last word."""
    if call.deterministic or not variant.can_fuse:
        return False
    if call.packed and call.q.shape[0] < call.batch * variant.query_step:
        return False  # Each sequence's sums are padded to whole steps, which would more than double them.
    keys = min(call.max_seqlen_k, call.k.shape[-3])
    if call.right >= 0:
        queries = min(call.max_seqlen_q, call.q.shape[-3], keys)
        keys = min(keys, keys - queries // 2 + call.right)
        if call.left >= 0 and call.sinks is None:
            keys = min(keys, call.sink_tokens + call.left + call.right)
    return keys > fusing_keys(variant)
