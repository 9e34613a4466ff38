"""`write_cache` in Triton, for sm80 and later. This module imports without Triton, and the kernel loads later."""

from sparsetile.ops.attention.cache_writing.call import Call
from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.runtime.plan import Plan
from sparsetile.runtime.triton_support import unsupported_tensor


def plan(spec: Call) -> Plan | str:
    tokens, heads, _ = spec.k.shape
    if refusal := unsupported_tensor(spec.k, spec.backend) or unsupported_tiles(heads, tokens):
        return refusal
    from sparsetile.ops.attention.cache_writing.portable import kernel

    return kernel.plan(spec)
