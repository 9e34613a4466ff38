"""Summaries in Triton. This module imports without Triton; the kernels load when the first call is planned."""

from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.ops.attention.summaries.call import SPAN, Choice, Update
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.triton_support import unsupported_tensor

_WIDEST_ROW = 1024  # bytes. The tiles of wider heads overflow the smallest shared memory.


def update(spec: Update) -> Plan | str:
    if refusal := unsupported_tensor(spec.k, spec.backend) or unsupported_tiles(spec.k.shape[2], spec.spans * SPAN):
        return refusal
    from sparsetile.ops.attention.summaries.portable import updating

    return updating.plan(spec)


def choose(spec: Choice) -> Plan | str:
    planes = spec.q.shape[0] * spec.q.shape[2]
    if refusal := unsupported_tensor(spec.q, spec.backend) or unsupported_tiles(planes, spec.columns):
        return refusal
    if spec.q.shape[3] * spec.q.element_size() > _WIDEST_ROW:
        return "float32 with a head dim above 256"
    from sparsetile.ops.attention.summaries.portable import choosing

    return choosing.plan(spec)
