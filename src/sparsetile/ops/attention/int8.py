"""What the back ends of 8-bit attention share: the recipe, and which calls it applies to.

Keys are quantised in groups of `group_size`, counted from each sequence's first key, for each KV head. A key is *valid*
if it is inside its sequence and no per-key bias hides it. Other keys count as zeros, and in no mean or maximum. So no
other sequence, padding or unkept block reaches a result. All rounding is to the nearest even number, and every maximum
below is at least 1e-30 and propagates NaN.

- Rotation spreads an outlier channel over all of them: q' = q R and k' = k R in fp32, with `rotation`'s R of width W.
- Each query has a scale: qs = max|q'| / 127 and Q8 = round(q' / qs).
- Each group has a mean m of k', itself in 8 bits: ms = max|m| / 127 and M8 = round(m / ms). The rest, r = k' - ms M8,
  has one scale for the group: ks = max|r| / 127 and K8 = round(r / ks).
- Each group's values have a scale: vs = max|v| / 448 and V8 = e4m3(v / vs).
- Without softcap and ALiBi, Q8.K8 drops its low byte: it becomes 256 (ceil(Q8.K8 / 256) - 1/2), which is off by less
  than rounding q and k has already put it.
- A score is (scale / W) qs (ks Q8.K8 + ms Q8.M8). Softcap, bias, ALiBi and the masks follow. Call that, in base 2, x.
- With `top` a query's largest x in a group, clamp(round(126 + 8 (x - top)), 0, 126) is the byte of an e4m3 number. The
  weight is that number times 2^top / 448. The denominator sums these same weights, and groups are added in fp32.
- Rounding q loses (scale / W) (q' - qs Q8).(ms M8) of every score, which is large when the keys share an offset. It is
  put back for the whole row with the M8 of one visited group. That changes only the log-sum-exp and the share of the
  sink logit, except under softcap, where it is added before the cap.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsetile.ops.attention.arguments import FEW_QUERIES, OWN_PRECISION
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.portable.tiling import has_few_queries
from sparsetile.runtime import driver, private
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.plan import Plan, Steps
from sparsetile.runtime.scalars import power_of_two

SMALLEST_MAXIMUM = 1e-30

_PADDING_GAP = 8192.0
"""A key is padding if its bias is this far below that of a key seen with it. Masks use -10,000 and less."""

_LEAST_QUERIES = 2048
_LEAST_KEYS = {(64, False): 4096, (64, True): 30_000, (128, False): 2048, (128, True): 30_000}
"""For 8 bits to be faster, a sequence needs that many queries, each seeing this many keys on average. The table goes by
the rotated width, and by whether there is a block mask. The host does not know a mask's density, so its entries are the
lengths from which a mask that keeps a twentieth of the blocks still gains."""


def group_size(call: Call) -> int:
    """The keys that share a mean and scales. A group never straddles two blocks of the mask."""
    return math.gcd(call.block_k, 64) if call.block_q % 128 or call.block_k % 128 else 128


def rotated_width(call: Call) -> int:
    return power_of_two(max(64, call.q.shape[-1], call.v.shape[-1]))


def drops_low_byte(call: Call) -> bool:
    return not call.softcap and call.alibi_slopes is None


def is_per_key(bias: Tensor) -> bool:
    """Whether a 4-D bias, or its form, is the same for every head and query, as key padding is."""
    shape, strides = bias.shape, bias.stride()
    return (shape[1] == 1 or strides[1] == 0) and (shape[2] == 1 or strides[2] == 0)


def padding_rule(call: Call) -> Callable[[Tensor], Tensor] | None:
    """What turns the finite padding of a per-key bias into -inf, so that it stays out of the means and scales.

    A query that sees only such keys must still attend to them. So a key is compared only with one that every query
    sees too, and a block mask or a left bound leaves no such key. ALiBi could make up for the gap.
    """
    if call.bias is None or call.bias.dtype == torch.bool or call.bias.shape[3] < 2:
        return None
    if call.masked or call.left >= 0 or call.lefts is not None or call.alibi_slopes is not None:
        return None
    return partial(_hide_padding, call.right < 0 and not call.packed)


def _hide_padding(sees_all_keys: bool, bias: Tensor) -> Tensor:
    row = bias[:, :1, :1].float()
    seen = row.amax(3, keepdim=True) if sees_all_keys else row[..., :1]
    return row.masked_fill(row < seen - _PADDING_GAP, -math.inf).contiguous()


def with_padding_hidden(steps: Steps, spec: Call) -> Call:
    rule = padding_rule(spec)
    if rule is None or spec.bias is None:
        return spec
    shape = (spec.bias.shape[0], 1, 1, spec.bias.shape[3])
    return spec._replace(bias=steps.make(shape, torch.float32, rule, spec.bias))  # type: ignore[arg-type]


def rotation(width: int, device: torch.device | str) -> Tensor:
    """Hadamard's matrix in fp32, so R R^T = width I. Signs on its rows keep it from focusing a constant vector."""
    index = torch.arange(width, device=device)
    bits = (index[:, None] >> torch.arange(width.bit_length(), device=device)) & 1
    flips = (bits[:, 0:6:2] * bits[:, 1:6:2]).sum(1, keepdim=True) + (bits[:, None] * bits).sum(2)
    return (1 - 2 * (flips % 2)).float()


def sparing_training(call: Call) -> Call:
    """Withdraws the environment variable's request if a backward pass may depend on the call.

    Checkpointing runs a function twice, and the two runs must agree whichever of their calls record a gradient.
    """
    tensors = [x for x in (call.q, call.k, call.v, call.bias, call.sink_logits) if isinstance(x, Tensor)]
    if needs_gradient(*tensors) or (not is_dynamo_compiling() and private.may_be_checkpointed()):
        return call._replace(may_use_int8=False)
    return call


def is_faster(spec: Call) -> bool:
    """Whether the Hopper kernels save more time in 8 bits than quantising takes."""
    sequences = max(spec.batch, 1) if spec.packed else 1  # The maximum lengths of packed ones may be overestimates.
    queries, keys = spec.q.shape[-3] // sequences, min(spec.keys_seen, spec.k.shape[-3] // sequences)
    least_keys = _LEAST_KEYS.get((rotated_width(spec), spec.masked), math.inf)
    return queries >= _LEAST_QUERIES and keys >= least_keys and not has_few_queries(spec)


def substitute(plan_on_hopper: Callable[[Call], Plan | str], spec: Call) -> tuple[Call, str | None] | None:
    """`Operation`'s `substitute`. A bias that 8 bits cannot take runs in the inputs' own precision."""
    if spec.precision != "int8" and not spec.may_use_int8:
        return None
    if spec.bias is not None and not is_per_key(spec.bias):
        own = spec if spec.may_use_int8 else spec._replace(precision=OWN_PRECISION.get(spec.q.dtype, "ieee"))
        return own, "int8 does not support a bias that differs between heads or queries"
    if not spec.may_use_int8:
        return None
    if spec.dropout:
        return spec, "int8 does not support dropout"
    in_8_bits = spec._replace(precision="int8")
    on_hopper = spec.backend in ("", "hopper") and not driver.off_hopper(spec.q)
    if on_hopper and is_faster(spec) and not isinstance(plan_on_hopper(in_8_bits), str):
        return in_8_bits, None
    return spec, "int8 is not known to be faster for this call"


def substitute_with_cache(spec: Call) -> tuple[Call, str] | None:
    """Quantising reads the whole cache once, which is all that a few queries have to do."""
    if spec.precision != "int8":
        return None
    own = spec._replace(precision=OWN_PRECISION.get(spec.q.dtype, "ieee"))
    if spec.longest_q <= FEW_QUERIES or not spec.has_pairs or not spec.longest_k:
        return own, f"int8 is slower on up to {FEW_QUERIES} queries"
    if spec.lefts is not None or spec.sinks is not None:
        return own, "int8 does not support a window for each head over a cache"
    return None
