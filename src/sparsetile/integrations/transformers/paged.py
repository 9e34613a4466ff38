"""One layer's call under continuous batching: the new tokens of many requests in one row, and a paged cache.

transformers 5.27 updates the cache before this call, and leaves the layer's own bounds and pages among the keywords.
5.17 passes the whole cache, and leaves both to us.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

import sparsetile
from sparsetile.integrations.transformers.patterns import Packing, pattern_for, with_precision
from sparsetile.integrations.transformers.rules import Rule

RULES: WeakKeyDictionary[nn.Module, Rule] = WeakKeyDictionary()
"""What each layer sees, as `screen` found it. Continuous batching gives a layer no mask that would say."""


@torch.compiler.disable  # The caches are overlapping views of one tensor, which compiled code cannot write to.
def attend_to_requests(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """It takes and returns `(1, tokens, H, D)`. Tokens that only pad the batch get zeros."""
    if (rule := RULES.get(module)) is None:
        raise ValueError(f"{type(module).__name__} was not on sparsetile when continuous batching started")
    options = {**options, "causal": True, "window": None if rule.reach is None else (rule.reach, 0)}
    if extras.get("block_table") is not None:
        pattern_for(module, q[:, :1], 0, rule)
        options = with_precision(module, q[:, :1], k, v, options)
        return _decode(module, q.transpose(0, 1), k[0], v[0], extras, options).transpose(0, 1)
    keys, values, packing = _gather(module, k, v, extras)
    longest = q[:, : packing[2]]  # Whether this is a decoding step depends on each request's tokens, not on their sum.
    pattern = pattern_for(module, longest, packing[3], rule)
    options = with_precision(module, longest, keys, values, options, pattern)
    if pattern is not None:
        return pattern.attend(q[0], keys, values, packing, options)[None]
    return sparsetile.attention_varlen(q[0], keys, values, *packing, **options)[None]


def _gather(module: Any, k: Tensor, v: Tensor, extras: dict[str, Any]) -> tuple[Tensor, Tensor, Packing]:
    """Each request's cached and new keys and values, packed."""
    starts_q, starts_k = extras["cu_seq_lens_q"], extras["cu_seq_lens_k"]
    if "max_length_q" in extras:
        return k[0], v[0], (starts_q, starts_k, extras["max_length_q"], extras["max_length_k"])
    cache, longest_k = extras["cache"], extras["max_seqlen_k"]
    if isinstance(starts_k, dict):
        kind = cache.config.layer_types[module.layer_idx]
        starts_k, longest_k = starts_k[kind], longest_k[kind]
    indices = extras["read_index"], extras["write_index"]
    k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), module.layer_idx, *indices)
    return k, v, (starts_q, starts_k, extras["max_seqlen_q"], longest_k)


def _decode(module: Any, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """One token for each request, which reads its pages in place. A request that pads the batch has length 0."""
    lengths, table = extras["cu_seq_lens_k"].diff(), extras["block_table"]
    if "k_cache" in extras:
        pages = extras["k_cache"], extras["v_cache"]
        return sparsetile.attention_with_cache(
            q, *pages, lengths - 1, k=k[:, None], v=v[:, None], block_table=table, **options
        )
    cache = extras["cache"]
    group, place = cache.layer_index_to_group_indices[module.layer_idx]
    table, size, last = table[group], cache.block_size, (lengths - 1).clamp(min=0).long()
    # Requests whose whole prompt was cached each write its last token to the same slot, which an append would refuse.
    slots = table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size
    slots = slots.where(lengths > 0, cache.write_trash_index)
    k_cache = cache.key_cache[place].index_copy_(0, slots, k).unflatten(0, (-1, size))
    v_cache = cache.value_cache[place].index_copy_(0, slots, v).unflatten(0, (-1, size))
    return sparsetile.attention_with_cache(q, k_cache, v_cache, lengths, block_table=table, **options)
