"""The launch of cache_step.cu, for a decoding step on short sequences."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from sparsetile.ops.attention.call import Call, laid_out
from sparsetile.ops.attention.hopper import kernels
from sparsetile.ops.attention.hopper.cache_parameters import STRIDES, CacheParameters, most_keys, row_strides
from sparsetile.ops.attention.hopper.plans import configuration_of, with_positive_scale
from sparsetile.runtime import driver
from sparsetile.runtime.form import ALIGNMENT, broadcast_strides
from sparsetile.runtime.plan import Plan, Steps

_ROWS, _LARGEST_CLUSTER = 8, 8
_KEYS_OF_A_ROUND = 128  # 16 for each warp of a block
_MOST_BYTES_OF_A_BLOCK = 3 * 2**19
"""A block reads that in about 35 us. With more, one long sequence could leave the other SMs idle for too long."""


def _is_in_chunks(x: Tensor) -> bool:
    """Whether its rows can be read 16 bytes at a time."""
    common = math.gcd(x.shape[-1], *broadcast_strides(x)[:-1]) * x.element_size()
    return x.stride(-1) == 1 and math.gcd(common, x.data_ptr()) % ALIGNMENT == 0


def _cluster(spec: Call) -> int:
    """A block's start and end take microseconds, so it is the size that gives no SM a second one."""
    filling = driver.gpu(spec.q.get_device()).sm_count // (spec.batch * spec.k.shape[2])
    rounds = -(-most_keys(spec, spec.longest_q) // _KEYS_OF_A_ROUND)
    return 1 << (max(min(filling, rounds, _LARGEST_CLUSTER), 1).bit_length() - 1)


def takes(spec: Call) -> bool:
    plain = not spec.masked and spec.alibi_slopes is None and spec.lefts is None and spec.sinks is None
    fits = spec.q.shape[-2] // spec.k.shape[2] * max(spec.longest_q, 1) <= _ROWS and not configuration_of(spec).wide
    read = most_keys(spec, spec.longest_q) * (spec.k.shape[3] + spec.v.shape[3]) * spec.k.element_size()
    short = read <= _MOST_BYTES_OF_A_BLOCK * _cluster(spec) and (spec.left < 0 or not spec.sink_tokens)
    return plain and fits and short and _is_in_chunks(spec.k) and _is_in_chunks(spec.v)


def _sizes(capacity: int | None, k: Any, v: Any) -> tuple[int, ...]:
    """All that changes as a contiguous cache grows. k and v each start with a shape and its strides."""
    return *k[1][:3], *v[1][:3], capacity or k[0][1]


def plan(spec: Call) -> Plan:
    steps, (_, _, kv_heads, dim) = Steps(spec), spec.k.shape
    spec, _ = with_positive_scale(steps, laid_out(steps, spec))
    q = spec.q if _is_in_chunks(spec.q) else steps.copy(spec.q)
    blocks = _cluster(spec)
    parameters = CacheParameters(steps, spec, q.shape[-2] // kv_heads, resizable=True)
    sizes = steps.numbers(partial(_sizes, None if spec.block_table is None else spec.longest_k), spec.k, spec.v)
    parameters.values.update(zip((*STRIDES, "max_seqlen_k"), sizes, strict=True))
    parameters.values.update(
        q_data=q, q_strides=row_strides(q), k_data=spec.k, v_data=spec.v, key_dim=dim, blocks=blocks
    )
    parameters.launch(
        kernels.cache_step_kernel(configuration_of(spec), spec.fp8, blocks), spec.batch * kv_heads * blocks
    )
    return parameters.returning()
