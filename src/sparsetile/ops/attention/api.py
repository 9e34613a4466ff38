"""The attention functions. docs/guides/attention.md gives each argument's meaning."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention import arguments, operators
from sparsetile.ops.attention.arguments import Window
from sparsetile.ops.attention.block_mask import BlockMask
from sparsetile.ops.attention.call import Call
from sparsetile.ops.attention.dropout import call_state, check_probability
from sparsetile.ops.attention.shortcut import Shortcut, find_shortcut, mask_parts, shortcut_key
from sparsetile.runtime.backends import forced_backend
from sparsetile.runtime.checks import autocast
from sparsetile.runtime.repeats import remember

Packing = tuple[Tensor, Tensor, int, int]

_shortcuts: dict[Hashable, Shortcut | None] = {}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout: float = 0.0,
    generator: torch.Generator | None = None,
    seed_offset: Tensor | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention of q `(B, Sq, H, D)` over k `(B, Sk, Hkv, D)` and v `(B, Sk, Hkv, Dv)`.

    Query `i` sits on key `c = i + Sk - Sq`. A query that sees no key gives zeros and a log-sum-exp of `-inf`.

    Args:
        block_mask: The blocks to keep. It is intersected with `causal` and `window`.
        causal: Keep keys `j <= c`.
        window: `(left, right)` keeps `c - left <= j <= c + right`. None or a negative bound is unbounded. `left` may be
            an int tensor `(H,)`.
        sink_tokens: Keys `j < sink_tokens` are exempt from `left`. An int, or an int tensor `(H,)`.
        scale: Multiplies `q . k`. The default is `D ** -0.5`.
        bias: Broadcasts to `(B, H, Sq, Sk)`. Float is added and receives a gradient; bool keeps where True.
        alibi_slopes: `(H,)` or `(B, H)`. Subtracts `slope * abs(c - j)`.
        softcap: Replaces a score `s` by `softcap * tanh(s / softcap)`, before `bias` and ALiBi.
        sink_logits: `(H,)`: one more logit in each row's denominator. Receives a gradient.
        dropout: The share of probabilities to drop.
        generator: Draws dropout's random state, in place of the device's default generator.
        seed_offset: int64 `(2,)`, from `dropout_state`. Fixes dropout's mask, and no generator advances.
        precision: Operand type of the inner products: "ieee", "tf32", "fp16" or "bf16".
        deterministic: Make all gradients repeat bit for bit.
        return_lse: Also return each row's natural log-sum-exp, in fp32, `(B, H, Sq)`.

    Returns:
        `out (B, Sq, H, Dv)`, or `(out, lse)`.
    """
    result = _attend(
        q, k, v, None, block_mask, causal, window, sink_tokens, scale, bias, alibi_slopes, softcap, sink_logits,
        dropout, generator, seed_offset, precision, deterministic,
    )  # fmt: skip
    return result if return_lse else result[0]


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout: float = 0.0,
    generator: torch.Generator | None = None,
    seed_offset: Tensor | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`attention` for sequences packed into q `(total_q, H, D)`, k `(total_k, Hkv, D)` and v `(total_k, Hkv, Dv)`.

    Sequence `b` holds tokens `cu_seqlens[b]` to `cu_seqlens[b + 1]`, and counts positions and blocks from its own first
    token. Tokens outside every sequence give zeros. `max_seqlen_q` and `max_seqlen_k` may be overestimates; they size
    `block_mask` and `bias`. The log-sum-exp is `(H, total_q)`.
    """
    result = _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), block_mask, causal, window, sink_tokens,
        scale, bias, alibi_slopes, softcap, sink_logits, dropout, generator, seed_offset, precision, deterministic,
    )  # fmt: skip
    return result if return_lse else result[0]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, block_mask: Any, causal: bool, window: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `make_call`."""
    if torch.compiler.is_compiling():
        return operators.attend(make_call(q, k, v, packing, block_mask, causal, window, *rest))
    starts_q, starts_k, queries, keys = packing or (None, None, None, None)
    keep, blocks = mask_parts(block_mask)
    bounds = window if type(window) is tuple else (window,)
    tensors = q, k, v, starts_q, starts_k, keep
    key = shortcut_key(tensors, (packing is None, bounds is window, queries, keys, causal, *blocks, *rest, *bounds))
    if shortcut := _shortcuts.get(key):
        return operators.attend(shortcut.call(*tensors, None, None), shortcut.forward)
    call = make_call(q, k, v, packing, block_mask, causal, window, *rest)
    result = operators.attend(call)
    if key is not None and key not in _shortcuts:
        remember(_shortcuts, key, find_shortcut(call, *tensors, None, None))
    return result


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None = None,
    block_mask: BlockMask | None = None,
    causal: bool = False,
    window: Window | None = None,
    sink_tokens: int | Tensor = 0,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout: float = 0.0,
    generator: torch.Generator | None = None,
    seed_offset: Tensor | None = None,
    precision: str | None = None,
    deterministic: bool = False,
) -> Call:
    q, k, v = autocast(q, k, v)
    arguments.check_qkv(q, k, v, packed=packing is not None)
    device, shape = q.device, q.shape
    heads = shape[-2]
    if packing is None:
        starts_q = starts_k = None
        batch, queries, keys = shape[0], shape[1], k.shape[1]
    else:
        starts_q, starts_k, queries, keys = arguments.packing(device, *packing)
        batch = starts_q.shape[0] - 1
    scores = (batch, heads, queries, keys)
    lefts, left, right = arguments.window_bounds(window, causal, device, heads)
    keep, block_q, block_k = arguments.mask_blocks(block_mask, device, scores, causal)
    sinks, sink_count = arguments.sink_counts(sink_tokens, device, heads)
    bias = arguments.score_bias(bias, q, scores)
    sink_logits = arguments.sink_scores(sink_logits, q, heads)
    alibi_slopes = arguments.slopes(alibi_slopes, q, batch, heads)
    scale, softcap = arguments.score_scale(scale, shape[-1]), arguments.score_cap(softcap)
    precision, backend = arguments.operand_precision(precision, q), forced_backend()
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    dropout = check_probability("dropout", dropout)
    seed_offset = call_state(dropout, device, generator, seed_offset)  # Last: a refused call advances no generator.
    return Call(
        q, k, v, bias, sink_logits, alibi_slopes, starts_q, starts_k, keep, lefts, sinks, seed_offset, queries, keys,
        block_q, block_k, left, right, sink_count, scale, softcap, dropout, precision, deterministic, backend,
    )  # fmt: skip


def backend_of(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> str:
    """The back end that `attention` runs these arguments on. For `attention_varlen`, add `packing`."""
    return operators.backend_name(make_call(q, k, v, **keywords))
