"""The Hopper attention kernels, and the configuration that each is compiled for. Nothing here looks at a call."""

import functools
import math
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

STORE_ROWS = 16
"""The rows in a TMA box of out, dq, dk and dv. Each warp stores its own rows."""

STREAMS = 1024
"""How many streams have a tile counter of their own in each kernel's module."""

_SHARED_BYTES = 227 * 1024
_CONTROL_BYTES = 1536  # of each team, for its queue of steps and its barriers


def _tile_bytes(rows: int, cols: int) -> int:
    return 2 * rows * cols


class Configuration(NamedTuple):
    """All that is fixed at compile time. Masks, windows and packing are not part of it, so they compile nothing.

    The fields and properties reach the kernels as macros. A kernel takes them as given, and asserts that they fit.
    """

    dtype: torch.dtype  # float16 or bfloat16
    qk_dim: int  # the head dim of Q K^T, a multiple of 64; TMA pads smaller heads with zeros
    v_dim: int  # the head dim of V, likewise
    tile_rows: int  # the tokens that a team of warpgroups keeps: 64, 128 or (forward only) 192
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False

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
        """The keys in a step of the forward and dQ kernels."""
        return min(self.tile_rows, 128)

    @property
    def query_step(self) -> int:
        """The columns of scores that backward holds at once, and so the queries in a step of the dK and dV kernel.

        Registers suffice for 128 only at head dim 64, and without softcap, which needs some of its own.
        """
        return self.key_step if max(self.qk_dim, self.v_dim) == 64 and not self.softcap else 64

    @property
    def can_fuse(self) -> bool:
        """The fused backward kernel gives each of its two warpgroups a 64 x 64 square of a step's dQ."""
        return self.tile_rows == 128 and self.qk_dim == self.v_dim and self.query_step * self.qk_dim == 2 * 64 * 64

    def query_tile_stages(self, staging_cols: int) -> int:
        """The pipeline's depth in the forward and dQ kernels. A stage holds one of Q, K and V, so two make a step."""
        dim = max(self.qk_dim, self.v_dim)
        buffers = self._spare_bytes(staging_cols) // _tile_bytes(self.tile_rows, dim)
        return min(8, (buffers - (self.tile_rows > 128)) // 2 * 2)  # Three warpgroups keep Q in a buffer of its own.

    def staging_cols(self, fused: bool) -> int:
        """The width of the buffers through which the dK and dV kernel stores. Fused, they also hold dQ in fp32."""
        return 128 if fused else 64 if self.teams == 2 else math.gcd(self.qk_dim, self.v_dim)

    def key_tile_stages(self, fused: bool) -> int:
        """The pipeline's depth in the dK and dV kernel. A stage holds a step's Q, dO, lse and delta."""
        both_dims = self.qk_dim + self.v_dim
        kept = _tile_bytes(self.tile_rows, both_dims) + fused * 2 * _tile_bytes(self.tile_rows, self.query_step)
        term_bytes = 4 if self.softcap or self.dropout else 16  # See `Term` in key_gradients.cu.
        stage = _tile_bytes(self.query_step, both_dims) + 2 * self.query_step * term_bytes
        return min(4, (self._spare_bytes(self.staging_cols(fused)) - kept) // stage)

    def group_bytes(self, key_bias: bool) -> int:
        """The size of `Group` in int8.cuh: a step's keys and values in 8 bits, with their mean, scales and bias."""
        return 128 + 4 * self.key_step * key_bias + (self.key_step + 8) * self.qk_dim + self.key_step * self.v_dim

    def _spare_bytes(self, staging_cols: int) -> int:
        return _SHARED_BYTES // self.teams - _CONTROL_BYTES - _tile_bytes(self.tile_rows, staging_cols)


def _program(source: str, configuration: Configuration, **more: int) -> Program:
    names = (*Configuration._fields[1:], "teams", "threads", "key_step", "query_step")
    macros = {name: getattr(configuration, name) for name in names}
    macros |= {"bf16": configuration.dtype == torch.bfloat16, "shared_bytes": _SHARED_BYTES, "streams": STREAMS}
    defines = tuple((name.upper(), value) for name, value in (macros | more).items())
    return Program(Path(__file__).with_name(source), defines)


def _persistent(job: str, configuration: Configuration, **more: int) -> Kernel:
    program = _program(f"{job}.cu", configuration, **more)
    return Kernel(program, f"sparsetile_attention_{job}", configuration.threads, _SHARED_BYTES)


@functools.cache
def forward_kernel(configuration: Configuration) -> Kernel:
    """Writes out and lse. It is persistent, and loads Q in boxes of `tile_rows`, and K and V in boxes of `key_step`."""
    return _persistent("forward", configuration, stages=configuration.query_tile_stages(configuration.v_dim))


@functools.cache
def query_gradients_kernel(configuration: Configuration) -> Kernel:
    """Writes dq and delta. It is persistent, and loads all tensors in boxes of `tile_rows`."""
    return _persistent("query_gradients", configuration, stages=configuration.query_tile_stages(configuration.qk_dim))


@functools.cache
def key_gradients_kernel(configuration: Configuration, fused: bool) -> Kernel:
    """Writes dk and dv, and if `fused` adds to dQ's accumulators.

    It is persistent, and loads K and V in boxes of `tile_rows`, and Q and dO in boxes of `query_step`.
    """
    stages, staging_cols = configuration.key_tile_stages(fused), configuration.staging_cols(fused)
    return _persistent("key_gradients", configuration, fused=fused, stages=stages, staging_cols=staging_cols)


@functools.cache
def dq_sums_kernel(configuration: Configuration, job: Literal["clear_dq", "round_dq"]) -> Kernel:
    """The pass before the fused kernel, which also writes delta, or the pass after it, which writes dq."""
    plain = configuration._replace(softcap=False, alibi=False, dropout=False)
    return Kernel(_program("dq_sums.cu", plain), f"sparsetile_attention_{job}", 256)


@functools.cache
def choose_backward_kernel() -> Kernel:
    """One thread block, which samples the block mask and writes `fuse`."""
    program = _program("choose_backward.cu", Configuration(torch.float16, 128, 128, 128))
    return Kernel(program, "sparsetile_attention_choose_backward", 1024)


@functools.cache
def quantize_kernel(configuration: Configuration, key_bias: bool) -> Kernel:
    """Writes one group in each thread block, and loads K and V in boxes of `key_step`. `key_bias` means a float one."""
    plain, group_bytes = configuration._replace(softcap=False, alibi=False), configuration.group_bytes(key_bias)
    shared_bytes = _tile_bytes(plain.key_step, plain.qk_dim + plain.v_dim) + group_bytes + 32 * plain.key_step + 4096
    program = _program("quantize.cu", plain, key_bias=key_bias, group_bytes=group_bytes, quantize_bytes=shared_bytes)
    return Kernel(program, "sparsetile_attention_quantize", 2 * plain.key_step, shared_bytes)


@functools.cache
def forward_int8_kernel(configuration: Configuration, key_bias: bool) -> Kernel:
    """Writes out and lse from the groups. It is persistent, and loads Q in boxes of `tile_rows`."""
    sizes = {"stages": 4, "group_bytes": configuration.group_bytes(key_bias)}
    return _persistent("forward_int8", configuration, key_bias=key_bias, **sizes)
