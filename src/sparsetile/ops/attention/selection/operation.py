"""`select_blocks` as an operation."""

from functools import partial

from sparsetile.ops.attention.selection import hopper, portable
from sparsetile.ops.attention.selection import torch as torch_backend
from sparsetile.ops.attention.selection.call import Call, check, check_values
from sparsetile.runtime.operation import Operation
from sparsetile.runtime.plan import eagerly


def _flops(call: Call) -> int:
    """Of the scores. As in attention's count, `causal` saves nothing, and packed sequences count as the longest."""
    groups_q, groups_k = (
        -(-n // group) for n, group in zip((call.longest_q, call.longest_k), call.groups, strict=True)
    )
    depth = call.q.shape[-1] * (1 if call.method == "pooled" else call.stride)
    return 2 * call.batch * call.q.shape[-2] * groups_q * groups_k * depth


SELECT = Operation(
    "select_blocks",
    Call,
    check=check,
    backends={"hopper": hopper.plan, "portable": portable.plan, "torch": partial(eagerly, torch_backend.select)},
    results=3,
    shapes=lambda call: [call.q.new_empty(shape, dtype=dtype) for shape, dtype in call.results],
    check_values=check_values,
    flops=_flops,
)
