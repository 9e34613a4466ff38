"""`select_blocks` in Triton. This module imports without Triton; the kernels load when the first call is planned."""

from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.ops.attention.selection.call import Call
from sparsetile.ops.attention.selection.portable.tiling import Scorer
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.triton_support import unsupported_tensor


def plan(spec: Call, scorer: Scorer | None = None) -> Plan | str:
    planes, longest = spec.batch * spec.q.shape[-2], max(spec.longest_q, spec.longest_k)
    if refusal := unsupported_tensor(spec.q, spec.backend) or unsupported_tiles(planes, longest):
        return refusal
    from sparsetile.ops.attention.selection.portable import plans

    return plans.plan(spec, scorer)
