"""One attention layer's call: from transformers' arguments to the cheapest of our functions that is exact."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

import sparsetile
from sparsetile.integrations.transformers.masks import Side, SparsetileMask, as_bias
from sparsetile.integrations.transformers.patterns import ATTRIBUTE, Pattern
from sparsetile.integrations.transformers.rules import Rule
from sparsetile.runtime.checks import needs_gradient

_logger: Any = logging.get_logger("transformers.sparsetile")

_REFUSED = ("sinks", "indices", "block_indices", "block_table")
"""Arguments of a few models, and of continuous batching, that change the result and that we do not implement."""


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SparsetileMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """The entry in `AttentionInterface`. It takes `(B, H, S, D)` and returns `(B, S, H, D)`, and no weights."""
    for name in _REFUSED:
        if extras.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes `{name}` to its attention, which sparsetile does not support; "
                'use attn_implementation="eager"'
            )
    if extras.get("output_attentions"):
        _logger.warning_once('sparsetile computes no attention weights; use attn_implementation="eager" for them')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {"scale": scaling, "softcap": extras.get("softcap"), "sink_logits": extras.get("s_aux")}
    if dropout or extras.get("deterministic"):
        options.update(dropout=dropout, deterministic=bool(extras.get("deterministic")))
    pattern: Pattern | None = getattr(module, ATTRIBUTE, None)
    if pattern is not None and (module.training or q.shape[1] < pattern.min_tokens):
        pattern = None
    mask = _implied_mask(module, q.shape[1], k.shape[1], extras) if attention_mask is None else attention_mask
    if isinstance(mask, Tensor):
        return _biased(q, k, v, mask, extras.get("position_bias"), options, pattern), None
    if not isinstance(mask, SparsetileMask):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    if k.shape[1] != mask.slots:
        raise ValueError(f"{type(module).__name__} has {k.shape[1]} keys, but its mask was made for {mask.slots}")
    return _attend(q, k, v, mask, extras, options, pattern), None


def _implied_mask(module: nn.Module, queries: int, keys: int, extras: dict[str, Any]) -> SparsetileMask:
    """Without a mask, transformers leaves causality to the layer."""
    causal = extras.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    size = extras.get("sliding_window")
    return SparsetileMask(Rule(causal, size - 1 if causal and size else None), keys, keys - queries, None)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: SparsetileMask,
    extras: dict[str, Any],
    options: dict[str, Any],
    pattern: Pattern | None,
) -> Tensor:
    rule, position_bias = mask.rule, extras.get("position_bias")
    ruled = {**options, "causal": rule.causal, "window": None if rule.reach is None else (rule.reach, rule.reach)}
    if not rule.causal or rule.reach is not None:
        pattern = None
    if position_bias is None:
        if sides := _stated_sides(mask, extras) or mask.sides:
            return _packed(q, k, v, sides, ruled, pattern)
        if mask.spans is not None and "dropout" not in options and not needs_gradient(q, k, v, options["sink_logits"]):
            return sparsetile.attention_with_cache(q, k, v, mask.spans.ends, cache_starts=mask.spans.starts, **ruled)
        if mask.real is None and rule.sequences is None and not isinstance(mask.diagonal, Tensor):
            if rule.causal and (end := mask.diagonal + q.shape[1]) < mask.slots:
                k, v = k[:, :end], v[:, :end]
            if pattern is not None:
                ruled.update(pattern.keywords(q, k, None, options["scale"]))
            return sparsetile.attention(q, k, v, **ruled)
    bias, aligned = as_bias(mask, q.shape[1], q.device)
    return _biased(q, k, v, bias, position_bias, ruled if aligned else options, pattern)


def _stated_sides(mask: SparsetileMask, extras: dict[str, Any]) -> tuple[Side, Side] | None:
    """The sequences that a padding-free collator names. Causal layers only: a vision tower may get the text's."""
    if extras.get("cu_seq_lens_q") is None or not mask.rule.causal or mask.real is not None:
        return None
    names = ("cu_seq_lens_q", "max_length_q", "cu_seq_lens_k", "max_length_k")
    if missing := [name for name in names if extras.get(name) is None]:
        raise ValueError(f"cu_seq_lens_q must come with {', '.join(missing)}")
    return Side(extras[names[0]], extras[names[1]]), Side(extras[names[2]], extras[names[3]])


def _moved(tokens: Tensor, order: Tensor | None) -> Tensor:
    return tokens if order is None else tokens.index_select(0, order)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, sides: tuple[Side, Side], options: dict[str, Any], pattern: Pattern | None
) -> Tensor:
    (queries, keys), shape = sides, q.shape[:2]
    q = _moved(q.flatten(0, 1), queries.order)
    k, v = _moved(k.flatten(0, 1), keys.order), _moved(v.flatten(0, 1), keys.order)
    packing = queries.cu_seqlens, keys.cu_seqlens, queries.longest, keys.longest
    if pattern is not None:
        options = {**options, **pattern.keywords(q, k, packing, options["scale"])}
    return _moved(sparsetile.attention_varlen(q, k, v, *packing, **options), queries.places).unflatten(0, shape)


def _biased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    position_bias: Tensor | None,
    options: dict[str, Any],
    pattern: Pattern | None,
) -> Tensor:
    if pattern is not None:
        _logger.warning_once("sparse prefill was skipped: this call has a 4-D mask or a position bias")
    bias = position_bias if mask is None else mask
    if mask is not None and position_bias is not None:
        bias = position_bias.where(mask, -math.inf) if mask.dtype == torch.bool else position_bias + mask
    return sparsetile.attention(q, k, v, bias=bias, **options)
