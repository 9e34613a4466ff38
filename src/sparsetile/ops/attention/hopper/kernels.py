"""The Hopper attention kernels, and the configuration that each is compiled for. Nothing here looks at a call."""

import functools
import math
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from sparsetile.ops.attention.arguments import LARGEST_EXACT_LSE
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

STORE_ROWS = 16
"""The rows in a TMA box of out, dq, dk and dv. Each warp stores its own rows."""

HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))
"""Of Q K^T and of V. A call takes the first pair that holds its own, and TMA pads those with zeros."""

STREAMS = 1024
"""How many streams have a tile counter of their own in each kernel's module."""

PART_ROWS, FEWEST_ROWS = 256, 16
"""With a KV cache, the workspace has at most PART_ROWS rows of parts for each SM. A tile counts as FEWEST_ROWS or
more, which bounds its pieces."""

_SHARED_BYTES = 227 * 1024
_CONTROL_BYTES = 1536  # of each team, for its queue of steps and its barriers


def _tile_bytes(rows: int, cols: int) -> int:
    return 2 * rows * cols


class Configuration(NamedTuple):
    """All that is fixed at compile time. Lengths, windows, packing and what a mask keeps compile nothing.

    The fields and properties reach the kernels as macros. A kernel takes them as given, and asserts that they fit.
    """

    dtype: torch.dtype  # float16 or bfloat16
    qk_dim: int  # this and the next are a pair of HEAD_DIMS
    v_dim: int
    tile_rows: int  # the tokens that a team of warpgroups keeps: 64, 128 or (forward only) 192
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    cuts: bool = False  # whether a mask or a bool bias may hide single pairs
    bias: int = 0  # the bytes in an element of a float bias: 2 for `dtype`, 4 for fp32, or 0 without one

    @property
    def wide(self) -> bool:
        return self.qk_dim > 128

    @property
    def bias_staged(self) -> bool:
        """Whether shared memory has room for the bias. See bias.cuh."""
        return self.bias == 2 and self.qk_dim <= self.tile_rows

    @property
    def teams(self) -> int:
        """With tiles of 64 rows each consumer warpgroup is a team, with its own tile scheduler and producer."""
        return 2 if self.tile_rows == 64 else 1

    @property
    def threads(self) -> int:
        """One producer warpgroup, and one consumer warpgroup for each 64 rows."""
        return 128 + self.teams * self.tile_rows * 2

    @property
    def key_step(self) -> int:
        """The keys in a step of the forward kernel. O takes half of the registers at head dim 256."""
        return self.tile_rows // 2 if self.qk_dim == 256 else min(self.tile_rows, 128)

    @property
    def dq_key_step(self) -> int:
        """The same for the dQ kernel, which holds dP too."""
        return min(self.key_step, 64) if self.wide else self.key_step

    @property
    def splits_key_gradients(self) -> bool:
        """Whether dK and dV take a warpgroup each. One has room for both at 192 and 128, but then for no option."""
        options = self.softcap or self.alibi or self.dropout or self.bias
        return self.wide and (self.qk_dim == 256 or self.teams == 2 or bool(options))

    @property
    def key_tile_rows(self) -> int:
        """The keys in a tile of the dK and dV kernel."""
        return 64 if self.splits_key_gradients else self.tile_rows

    @property
    def query_step(self) -> int:
        """The columns of scores that backward holds at once, and so the queries in a step of the dK and dV kernel.

        Registers suffice for 128 only at head dim 64, and without softcap and a bias, which need some of their own.
        """
        return self.key_step if self.qk_dim == 64 and not self.softcap and not self.bias else 64

    @property
    def can_fuse(self) -> bool:
        """The fused backward kernel gives each of its two warpgroups a 64 x 64 square of a step's dQ.

        A float bias needs the gains that the dQ kernel finds.
        """
        return self.tile_rows == 128 and self.query_step * self.qk_dim == 2 * 64 * 64 and not self.bias

    def query_tile_stages(self, stage_rows: int, own_cols: int, score_cols: int) -> int:
        """The pipeline's depth in the forward and dQ kernels. A stage holds K, V or a part of Q."""
        return min(8, self._spare_bytes(own_cols, score_cols) // _tile_bytes(stage_rows, self.qk_dim))

    def staging_cols(self, fused: bool) -> int:
        """The width of the buffers through which the dK and dV kernel stores. Fused, they also hold dQ in fp32."""
        return 128 if fused else 64 if self.teams == 2 else math.gcd(self.qk_dim, self.v_dim)

    def key_tile_stages(self, fused: bool) -> int:
        """The pipeline's depth in the dK and dV kernel. A stage holds a step's Q, dO, lse and delta."""
        both_dims = self.qk_dim + self.v_dim
        kept = _tile_bytes(self.tile_rows, both_dims) + fused * 2 * _tile_bytes(self.tile_rows, self.query_step)
        term_bytes = 12 if self.bias else 8 if self.softcap or self.dropout else 32  # See step_terms.cuh.
        stage = _tile_bytes(self.query_step, both_dims) + self.query_step * term_bytes
        return min(4, (self._spare_bytes(self.staging_cols(fused), self.query_step) - kept) // stage)

    def group_bytes(self, key_bias: bool) -> int:
        """The size of `Group` in int8.cuh: a step's keys and values in 8 bits, with their mean, scales and bias."""
        return 128 + 4 * self.key_step * key_bias + (self.key_step + 8) * self.qk_dim + self.key_step * self.v_dim

    def _spare_bytes(self, own_cols: int, score_cols: int) -> int:
        """What is left beside buffers with this many columns for each row of the tile, and the bias of its scores."""
        cols = own_cols + score_cols * self.bias_staged
        return _SHARED_BYTES // self.teams - _CONTROL_BYTES - _tile_bytes(self.tile_rows, cols)


def _program(source: str, configuration: Configuration, **more: int) -> Program:
    names = (*Configuration._fields[1:], "teams", "threads", "key_step", "query_step", "bias_staged")
    macros = {name: getattr(configuration, name) for name in names}
    macros |= {"bf16": configuration.dtype == torch.bfloat16, "shared_bytes": _SHARED_BYTES, "streams": STREAMS}
    macros |= {"cache": False, "bias_gradient": False, "largest_exact_lse": int(LARGEST_EXACT_LSE)}
    defines = tuple((name.upper(), value) for name, value in (macros | more).items())
    return Program(Path(__file__).with_name(source), defines)


def _persistent(job: str, configuration: Configuration, **more: int) -> Kernel:
    program = _program(f"{job}.cu", configuration, **more)
    return Kernel(program, f"sparsetile_attention_{job}", configuration.threads, _SHARED_BYTES)


@functools.cache
def forward_kernel(configuration: Configuration) -> Kernel:
    """Writes out and lse. It is persistent, and loads Q in boxes of `tile_rows`, and K and V in boxes of `key_step`."""
    rows, dim, step = configuration.tile_rows, configuration.qk_dim, configuration.key_step
    part, staging = 128 if dim == 256 else dim, min(configuration.v_dim, 128)
    held = 0 if rows > 128 else part  # Three warpgroups have too few registers for Q.
    stage_rows = rows * part // dim
    stages = configuration.query_tile_stages(stage_rows, staging + dim - held, step)
    sizes = {
        "stages": stages,
        "stage_rows": stage_rows,
        "part_cols": part,
        "held_q_cols": held,
        "staging_cols": staging,
    }
    return _persistent("forward", configuration, **sizes)


def _cache_kernel(
    job: str, configuration: Configuration, fp8: bool, threads: int, **more: int
) -> tuple[Program, str, int]:
    operands = configuration._replace(dtype=torch.float16) if fp8 else configuration
    macros = {"cache": True, "fp8": fp8, "result_bf16": configuration.dtype == torch.bfloat16, **more}
    return _program(f"cache_{job}.cu", operands, **macros), f"sparsetile_attention_cache_{job}", threads


@functools.cache
def cache_kernels(configuration: Configuration, key_step: int, fp8: bool) -> tuple[Kernel, Kernel, Kernel]:
    """One thread block that plans, the persistent kernel that attends, and the one that merges the pieces' parts."""
    dim, plain = configuration.qk_dim, Configuration(*configuration[:4])
    part = 128 if dim == 256 else dim if key_step == 128 else 64
    held = 0 if dim == 256 else min(dim, 128)  # The scheduler takes more registers than without a cache.
    stage_rows = max(key_step, 128 * part // dim)
    stages = (_SHARED_BYTES - 2 * _CONTROL_BYTES - _tile_bytes(128, dim - held)) // _tile_bytes(stage_rows, dim)
    sizes = {"stages": min(stages, 14), "stage_rows": stage_rows, "part_cols": part, "held_q_cols": held}
    plan = _cache_kernel("plan", plain, fp8, 256, key_step=key_step, part_rows=PART_ROWS, fewest_rows=FEWEST_ROWS)
    attend = _cache_kernel("forward", configuration, fp8, configuration.threads, key_step=key_step, **sizes)
    return Kernel(*plan), Kernel(*attend, _SHARED_BYTES, early=True), Kernel(*_cache_kernel("merge", plain, False, 256))


@functools.cache
def cache_step_kernel(configuration: Configuration, fp8: bool, cluster: int) -> Kernel:
    """A cluster takes one KV head of one sequence. Its size is no part of the program."""
    return Kernel(*_cache_kernel("step", configuration, fp8, 256), cluster=cluster)


@functools.cache
def query_gradients_kernel(configuration: Configuration) -> Kernel:
    """Writes dq, delta and any gains. It is persistent. Its boxes have `tile_rows`, or for K and V `dq_key_step`."""
    dim, v_dim, step = configuration.qk_dim, configuration.v_dim, configuration.dq_key_step
    held_q, held_grad, part = (0, 128 if v_dim == 128 else 0, 64) if configuration.wide else (dim, v_dim, dim)
    stages = configuration.query_tile_stages(step, dim + v_dim - held_grad, min(step, configuration.query_step))
    sizes = {
        "stages": stages,
        "stage_rows": step,
        "part_cols": part,
        "held_q_cols": held_q,
        "held_grad_cols": held_grad,
    }
    return _persistent("query_gradients", configuration, key_step=step, **sizes)


@functools.cache
def key_gradients_kernel(configuration: Configuration, fused: bool, bias_gradient: bool = False) -> Kernel:
    """Writes dk and dv. It adds to dQ's accumulators if `fused`, and to the bias's with `bias_gradient`.

    It is persistent, and loads K and V in boxes of `key_tile_rows`, and Q and dO in boxes of `query_step`.
    """
    if configuration.splits_key_gradients:
        stages = {"q_stages": 3, "grad_stages": 2} if configuration.qk_dim == 256 else {"q_stages": 4, "grad_stages": 4}
        one_team = configuration._replace(tile_rows=64)
        return _persistent("wide_key_gradients", one_team, teams=1, bias_gradient=bias_gradient, **stages)
    sizes = {"stages": configuration.key_tile_stages(fused), "staging_cols": configuration.staging_cols(fused)}
    return _persistent("key_gradients", configuration, fused=fused, bias_gradient=bias_gradient, **sizes)


@functools.cache
def survey_bias_kernel(dtype: torch.dtype) -> Kernel:
    """Writes a state for each group of a bias of this type, and a bool one's bits. A warp takes one group."""
    bias = 0 if dtype == torch.bool else dtype.itemsize
    program = _program("survey_bias.cu", Configuration(dtype, 128, 128, 128, bias=bias))
    return Kernel(program, "sparsetile_attention_survey_bias", 128)


@functools.cache
def dq_sums_kernel(configuration: Configuration, job: Literal["clear_dq", "round_dq"]) -> Kernel:
    """The pass before the fused kernel, which also writes delta, or the pass after it, which writes dq."""
    plain = configuration._replace(softcap=False, alibi=False, dropout=False, cuts=False)
    return Kernel(_program("dq_sums.cu", plain), f"sparsetile_attention_{job}", 256)


@functools.cache
def choose_backward_kernel() -> Kernel:
    """One thread block, which samples the block mask and writes `fuse`."""
    program = _program("choose_backward.cu", Configuration(torch.float16, 128, 128, 128))
    return Kernel(program, "sparsetile_attention_choose_backward", 1024)


@functools.cache
def quantize_kernel(configuration: Configuration, key_bias: bool) -> Kernel:
    """Writes one group in each thread block, and loads K and V in boxes of `key_step`. `key_bias` means a float one."""
    plain, group_bytes = (
        configuration._replace(softcap=False, alibi=False, cuts=False),
        configuration.group_bytes(key_bias),
    )
    shared_bytes = _tile_bytes(plain.key_step, plain.qk_dim + plain.v_dim) + group_bytes + 32 * plain.key_step + 4096
    program = _program("quantize.cu", plain, key_bias=key_bias, group_bytes=group_bytes, quantize_bytes=shared_bytes)
    return Kernel(program, "sparsetile_attention_quantize", 2 * plain.key_step, shared_bytes)


@functools.cache
def forward_int8_kernel(configuration: Configuration, key_bias: bool) -> Kernel:
    """Writes out and lse from the groups. It is persistent, and loads Q in boxes of `tile_rows`."""
    sizes = {"stages": 4, "group_bytes": configuration.group_bytes(key_bias)}
    return _persistent("forward_int8", configuration, key_bias=key_bias, **sizes)
