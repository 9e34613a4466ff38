"""What the Hopper kernels take, and which of them runs a call. Every choice is a pure function of the call."""

import torch

from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.hopper.kernels import Configuration
from sparsetile.runtime import compiler, driver

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}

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


def configuration_of(call: Call) -> Configuration:
    dim = 64 if call.q.shape[-1] <= 64 and call.v.shape[-1] <= 64 else 128
    rows = 64 if call.block_q % 128 or call.block_k % 128 else 128
    return Configuration(
        call.q.dtype, dim, dim, rows, call.softcap > 0, call.alibi_slopes is not None, call.dropout > 0
    )


def forward_configuration(call: Call) -> Configuration:
    """At head dim 64 a third warpgroup hides the softmax better, once sequences are long enough for its tiles."""
    variant = configuration_of(call)
    plain = variant == Configuration(variant.dtype, 64, 64, 128)
    plain = plain and call.keep is None and call.left < 0 and call.lefts is None
    queries = call.q.shape[-3] // (call.batch if call.packed else 1)
    # Under a causal mask the wider tiles also waste more on the diagonal.
    long = queries >= _THREE_WARPGROUPS_FROM * (1 if call.right < 0 else 2)
    return variant._replace(tile_rows=192) if plain and long else variant


def fusing_keys(variant: Configuration) -> int:
    """How many keys a query must see, on average, for the fused backward pass to be the faster one.

    It needs five matrix products where two kernels need seven, and draws dropout's mask once, but pays for clearing and
    rounding dQ's sums.
    """
    return 4 * variant.qk_dim + (0 if variant.dropout else 512)


def may_fuse(call: Call, variant: Configuration) -> bool:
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
