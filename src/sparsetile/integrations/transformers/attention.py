"""One attention layer's call: from transformers' arguments to the cheapest of our functions that is exact."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sparsetile
from sparsetile.integrations.transformers.architectures import hides_its_picks, knows_its_causality, logger, reads_text
from sparsetile.integrations.transformers.closures import is_readable
from sparsetile.integrations.transformers.masks import LazyMask
from sparsetile.integrations.transformers.paged import attend_to_requests
from sparsetile.integrations.transformers.patterns import (
    BIASED,
    MASKED,
    Pattern,
    call_attention,
    pattern_for,
    settings_of,
    with_precision,
)
from sparsetile.integrations.transformers.rules import Rule
from sparsetile.integrations.transformers.steps import DECODERS
from sparsetile.integrations.transformers.visibility import (
    Side,
    Visibility,
    is_aligned,
    masks_for,
    used_keys,
    without_padding,
)
from sparsetile.ops.attention.arguments import MAX_TOKENS
from sparsetile.runtime.checks import needs_gradient
from sparsetile.runtime.private import version_of

_REFUSED = {
    "block_indices": "picks blocks of keys for a kernel of its own",
    "block_table": "was given a paged cache outside continuous batching",
}
PAIR_TERMS = ("position_bias", "indices", "sinks")
"""Arguments that have values for each query, and that only the call with a bias takes."""

_NOT_SPARSE = (*_REFUSED, *PAIR_TERMS, "cu_seq_lens_q")
_RARE = frozenset((*_NOT_SPARSE, "output_attentions"))


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """The entry in `AttentionInterface`. It takes `(B, H, S, D)` and returns `(B, S, H, D)`, and no weights."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {"scale": scaling, "softcap": extras.get("softcap"), "sink_logits": extras.get("s_aux")}
    if dropout or extras.get("deterministic"):
        options.update(dropout=dropout, deterministic=bool(extras.get("deterministic")))
    seen = _visibility(module, attention_mask, q, k, extras)
    stated, has_pair_terms = None, False
    if (decoders := settings_of(module, DECODERS)) is not None:
        simple = isinstance(seen, Visibility) and all(extras.get(name) is None for name in _NOT_SPARSE)
        if (out := decoders[-1].attend(module, q, key, v, seen if simple else None, extras, options)) is not None:
            return out, None
    if [name for name in extras if name in _RARE]:
        if "read_index" in extras:
            return attend_to_requests(module, q, k, v, extras, options), None
        _check(module, extras)
        stated = _stated_sides(module, seen, q, k, extras)
        has_pair_terms = any(extras.get(name) is not None for name in PAIR_TERMS)
    if not isinstance(seen, Visibility) or has_pair_terms:
        pattern_for(module, q, k.shape[1], BIASED)
    elif (out := _unmasked(module, q, k, v, seen, stated, options)) is not None:
        return out, None
    return _masked(module, q, k, v, seen, stated, extras, options), None


def _check(module: nn.Module, extras: dict[str, Any]) -> None:
    for name, cause in _REFUSED.items():
        if extras.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} {cause} (`{name}`), which sparsetile does not support; "
                'use attn_implementation="eager"'
            )
    if extras.get("output_attentions") and not torch.compiler.is_compiling():
        logger.warning_once('sparsetile computes no attention weights; use attn_implementation="eager" for them')


def _is_causal(module: nn.Module, extras: dict[str, Any]) -> bool:
    if (causal := extras.get("is_causal")) is not None:
        return bool(causal)
    flagged, is_decoder = bool(getattr(module, "is_causal", False)), bool(getattr(module, "is_decoder", True))
    return flagged and knows_its_causality(type(module), type(getattr(module, "config", None)), is_decoder)


def _visibility(
    module: nn.Module, mask: LazyMask | Tensor | None, q: Tensor, k: Tensor, extras: dict[str, Any]
) -> Visibility | Tensor:
    (batch, queries, _, _), keys = q.shape, k.shape[1]
    if isinstance(mask, LazyMask):
        seen = mask.visibility
        if seen.batch == batch and seen.queries == queries and seen.slots == keys and not mask.was_edited():
            return seen
        mask = mask.as_tensor()  # It may still broadcast.
    if mask is None:  # transformers then leaves causality to the layer.
        causal, size = _is_causal(module, extras), extras.get("sliding_window")
        return Visibility(Rule(causal, size - 1 if causal and size else None), batch, queries, keys, keys - queries)
    if not isinstance(mask, Tensor):
        raise TypeError(f"{type(module).__name__} got a {type(mask).__name__} as its attention mask, not a tensor")
    if mask.shape[-1] != keys and mask.shape[-1] != 1:
        raise ValueError(f"{type(module).__name__} has {keys} keys, but its mask was made for {mask.shape[-1]}")
    return mask


def _stated_sides(
    module: nn.Module, seen: Visibility | Tensor, q: Tensor, k: Tensor, extras: dict[str, Any]
) -> tuple[Side, Side] | None:
    """The texts that a padding-free collator names, if they are this layer's. A vision tower may get them too."""
    rule, padded = (seen.rule, seen.real is not None) if isinstance(seen, Visibility) else (None, False)
    rule = None if rule is None or rule.pairs is not None else rule
    if extras.get("cu_seq_lens_q") is None or (padded and len(q) > 1):
        return None  # Padded rows are the sequences themselves, as for FlashAttention.
    if not (_is_causal(module, extras) if rule is None else rule.causal):
        config = getattr(module, "config", None)
        if not reads_text(type(config)):
            return None
        if getattr(config, "is_encoder_decoder", False) or getattr(config, "is_decoder", False):
            raise ValueError(
                f"{type(module).__name__} is part of an encoder and a decoder, and cu_seq_lens_q cannot bound the "
                "texts of both; pad the batch instead"
            )
        if q.shape[1] != k.shape[1]:  # Its keys are an image's.
            return None
    names = ("cu_seq_lens_q", "max_length_q", "cu_seq_lens_k", "max_length_k")
    if missing := [name for name in names if extras.get(name) is None]:
        raise ValueError(f"cu_seq_lens_q must come with {', '.join(missing)}")
    queries, keys = Side(extras[names[0]], extras[names[1]]), Side(extras[names[2]], extras[names[3]])
    if extras.get("indices") is not None and rule is not None and rule.sequences is None:
        raise ValueError(f"{type(module).__name__} has picked its keys across the packed texts; pass use_cache=False")
    if extras.get("indices") is None and hides_its_picks(type(getattr(module, "config", None))):
        raise ValueError(f"{type(module).__name__} picks its keys without regard to the packed texts; pad the batch")
    if not padded:
        _check_bounds(module, "cu_seq_lens_q", queries.cu_seqlens, q)
    if rule is None:  # Otherwise the keys past the last bound are a static cache's unused slots.
        _check_bounds(module, "cu_seq_lens_k", keys.cu_seqlens, k)
    return queries, keys


def _check_bounds(module: nn.Module, name: str, bounds: Tensor, tokens: Tensor) -> None:
    """A model may add tokens of its own, such as a class token or compressed keys, which belong to no text."""
    if is_readable(bounds):
        count, end = tokens.shape[:2].numel(), _last_bound(bounds, 0 if bounds.is_inference() else version_of(bounds))
        if end != count:
            raise ValueError(
                f"{type(module).__name__} has {count} tokens, but {name} ends at {end}; pad the batch instead"
            )


@functools.lru_cache(maxsize=2)
def _last_bound(bounds: Tensor, version: int) -> int:
    """Only the first layer of a pass waits for it."""
    return int(bounds[-1])


def _with_rule(options: dict[str, Any], rule: Rule) -> dict[str, Any]:
    return {**options, "causal": rule.causal, "window": None if rule.reach is None else (rule.reach, rule.reach)}


def _unmasked(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    stated: tuple[Side, Side] | None,
    options: dict[str, Any],
) -> Tensor | None:
    """None, after counting the call as exact, where it takes a mask."""
    rule = seen.rule
    options = _with_rule(options, rule)
    if stated and (seen.real is not None or rule.pairs is not None):
        pattern_for(module, q, seen.slots, MASKED)
        return None
    if sides := stated or (seen.texts and (seen.texts, seen.texts)):
        pattern = pattern_for(module, q, sides[1].longest, rule)
        return _packed(q, k, v, sides, with_precision(module, q, k, v, options, pattern), pattern)
    if seen.spans is not None:
        pattern_for(module, q, seen.slots, rule)
        if "dropout" in options or needs_gradient(q, k, v, options["sink_logits"]):
            return None
        options = with_precision(module, q, k, v, options)
        return sparsetile.attention_with_cache(q, k, v, seen.spans.ends, cache_starts=seen.spans.starts, **options)
    if seen.masks is not None:
        pattern = pattern_for(module, q, seen.slots, rule if rule.sequences is None else MASKED)
        if pattern is None:
            return None
        options = with_precision(module, q, k, v, options, pattern)
        return _packed(q, k, v, without_padding(seen, q.device), options, pattern)
    end: Any = seen.diagonal + seen.queries if rule.causal else seen.slots
    if end < seen.slots:
        k, v = k[:, :end], v[:, :end]
    pattern = pattern_for(module, q, end, rule)
    options = with_precision(module, q, k, v, options, pattern)
    if pattern is not None:
        return pattern.attend(q, k, v, None, options)
    return sparsetile.attention(q, k, v, **options)


def _moved(tokens: Tensor, order: Tensor | None) -> Tensor:
    return tokens if order is None else tokens.index_select(0, order)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sides: tuple[Side, Side],
    options: dict[str, Any],
    pattern: Pattern | None,
) -> Tensor:
    queries, keys = sides
    packing = queries.cu_seqlens, keys.cu_seqlens, queries.longest, keys.longest
    rows, q = q.shape[:2], _moved(q.flatten(0, 1), queries.order)
    k, v = _moved(k.flatten(0, 1), keys.order), _moved(v.flatten(0, 1), keys.order)
    out = call_attention(q, k, v, packing, **options) if pattern is None else pattern.attend(q, k, v, packing, options)
    return _moved(out, queries.places).unflatten(0, rows)


def _masked(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility | Tensor,
    stated: tuple[Side, Side] | None,
    extras: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    mask, hiding = (None, seen) if isinstance(seen, Tensor) else seen.masks or masks_for(seen, q.device)
    if isinstance(seen, Visibility) and is_aligned(seen):
        options = _with_rule(options, seen.rule)
    if stated:
        mask = _own_texts(stated, q, k) if mask is None else mask & _own_texts(stated, q, k)
    terms = [hiding, extras.get("position_bias")]
    if extras.get("indices") is not None:
        terms.append(_picked_keys(extras["indices"], k.shape[1]))
    given = [term for term in terms if term is not None]
    bias = functools.reduce(_combine, given) if given else None
    options = with_precision(module, q, k, v, {**options, "block_mask": mask, "bias": bias})
    if options.get("precision") == "int8" and bias is None and isinstance(seen, Visibility):
        options["bias"] = used_keys(seen, q.device)[:, None, None]  # Only a bias keeps other keys out of the scales.
    if extras.get("sinks") is None:
        return sparsetile.attention(q, k, v, **options)
    out, lse = sparsetile.attention(q, k, v, return_lse=True, **options)
    # One more logit for each query, `(B, H, S, 1)`, takes its share of the softmax.
    return (out * (lse[..., None] - extras["sinks"]).sigmoid().transpose(1, 2)).to(out.dtype)


def _own_texts(sides: tuple[Side, Side], q: Tensor, k: Tensor) -> sparsetile.BlockMask:
    """The bounds count the tokens of all rows. Those after the last bound see each other."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    places = torch.arange(batch * queries, device=q.device).view(batch, 1, queries)
    texts = torch.bucketize(places, sides[0].cu_seqlens, right=True)
    bounds = F.pad(F.pad(sides[1].cu_seqlens, (1, 0)), (0, 1), value=MAX_TOKENS)
    before = places // queries * keys
    return sparsetile.BlockMask.from_ranges(bounds[texts] - before, bounds[texts + 1] - before, keys)


def _picked_keys(indices: Tensor, keys: int) -> Tensor:
    """From the keys that an indexer picked for each query, `(B, [H,] S, n)`. An index out of range is padding."""
    indices = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    picked = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, indices, True)[
        ..., :keys
    ]
    return picked[:, None] if picked.ndim == 3 else picked


def _combine(first: Tensor, second: Tensor) -> Tensor:
    """Each is either bool, and keeps pairs, or is added to the scores."""
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second
