"""From products of queries and keys to probabilities.

Query and key indices `i` and `j` arrive shaped to broadcast over the tile, so that it may be either way round.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsetile.ops.attention.portable import tiles
from sparsetile.ops.attention.portable.problem import HeadRules, Rules
from sparsetile.ops.attention.portable.tiles import mma, operand
from sparsetile.ops.attention.portable.walk import Window
from sparsetile.runtime.triton_launch import values_of

LOG2_E = tl.constexpr(tiles.LOG2_E)
HIDDEN = tl.constexpr(float("-inf"))


class Softmax(NamedTuple):
    """Attention over the keys so far: `total / weight`, both relative to the largest score, `peak`."""

    total: Any
    peak: Any
    weight: Any


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The exponential form cancels near 0, where Taylor's series takes over."""
    y = x * x
    series = 1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835 - y * (1382 / 155925)))))
    return tl.where(y < 0.16, x * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def rounded_product(x: tl.tensor, factor: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The compiler would fuse a plain product into the subtraction of the row's maximum, which is a rounded product.
    For a huge score that leaves the rounding error in the exponent, and can turn the whole row into zeros."""
    if config.emulated:
        result = x * factor
    else:
        result = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [x, factor], tl.float32, True, 1)
    return result


@triton.jit
def score(
    products: tl.tensor,
    rules: Rules,
    local: HeadRules,
    i: tl.tensor,
    j: tl.tensor,
    masked: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, times `config.unit`, and softcap's derivative. Only a `masked` tile applies the window."""
    if rules.softcap is None:
        scores = rounded_product(products, rules.scale * config.unit, config)
        derivative = 1.0
    else:
        capped = tanh(products * (rules.scale / rules.softcap))
        scores = rounded_product(capped, rules.softcap * config.unit, config)
        derivative = 1 - capped * capped
    return restrict(scores, rules, local, i, j, masked, config), derivative


@triton.jit
def restrict(
    scores: tl.tensor,
    rules: Rules,
    local: HeadRules,
    i: tl.tensor,
    j: tl.tensor,
    masked: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Applies the bias, ALiBi and the window to scores that are scaled and capped."""
    window = local.window
    if rules.bias.data is not None:
        rows = rules.bias.data + local.bias_offset + i.to(tl.int64) * values_of(rules.bias.strides)[2]
        pointers = rows + (j if rules.bias.key_stride is None else j.to(tl.int64) * rules.bias.key_stride)
        bias = tl.load(pointers, (i < window.queries) & (j < window.keys), 0)
        if bias.dtype.is_floating():
            scores += bias.to(tl.float32)
        else:
            # Triton 3.6 lays out a product's operand by the narrowest load that it depends on. For bytes, beside
            # dropout, that takes 32 terms, and gives wrong sums of 16. A reduction hides the load from it.
            if config.step == 16:
                bias = tl.max(bias.to(tl.int32)[:, :, None], 2)
            scores = tl.where(bias != 0, scores, HIDDEN)
    if rules.slopes is not None:
        scores -= local.slope * config.unit * tl.abs((i + window.shift).to(tl.float32) - j.to(tl.float32))
    if masked:
        scores = tl.where(visible(window, i, j), scores, HIDDEN)
    return scores


@triton.jit
def visible(window: Window, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    diagonal = i + window.shift
    last = tl.where(i < window.queries, tl.minimum(diagonal + window.right, window.keys - 1), -1)
    return (j <= last) & ((j >= diagonal - window.left) | (j < window.sinks))


@triton.jit
def start_softmax(sink_logits: tl.tensor, head: tl.tensor, config: tl.constexpr) -> Softmax:
    """`head` is one index, or one for each row."""
    weight = tl.full((config.own,), 0.0, tl.float32)
    if sink_logits is None:
        peak = weight + HIDDEN
    else:
        peak = weight + tl.load(sink_logits + head) * config.unit
        weight += 1
    return Softmax(tl.full((config.own, config.width_v), 0.0, tl.float32), peak, weight)


@triton.jit
def absorb(state: Softmax, scores: tl.tensor, v: tl.tensor, kept: tl.tensor, config: tl.constexpr) -> Softmax:
    """Take in one more tile of keys. `kept` is dropout's mask, or None."""
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    origin = tl.where(peak == HIDDEN, 0.0, peak)
    decay = tl.exp2((state.peak - origin) * (LOG2_E / config.unit))
    weights = tl.exp2((scores - origin[:, None]) * (LOG2_E / config.unit))
    weight = state.weight * decay + tl.sum(weights, 1)
    if kept is not None:
        weights = tl.where(kept, weights, 0.0)
    total = mma(operand(weights, config), operand(v, config), state.total * decay[:, None], config)
    return Softmax(total, peak, weight)


@triton.jit
def finish_softmax(state: Softmax, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The output and the log-sum-exp; 0 and -inf for a row that saw nothing."""
    weight = tl.where(state.weight == 0, 1.0, state.weight)
    return state.total * (1 / weight)[:, None], state.peak * (1 / config.unit) + tl.log(weight)


@triton.jit
def probabilities(scores: tl.tensor, lse: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Rounding may leave a huge score above its row's log-sum-exp, but no probability is above 1."""
    origin = tl.where(lse == HIDDEN, -HIDDEN, lse * config.unit)
    return tl.exp2(tl.minimum((scores - origin) * (LOG2_E / config.unit), 0.0, tl.PropagateNan.ALL))
