"""Cuts a call down to the share that one process computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetile.ops.attention.call import Call

_OPTION_DIMS: dict[str, tuple[int | None, int | None]] = {
    "bias": (0, 1),
    "keep": (0, 1),
    "row_starts": (None, None),
    "cuts": (0, 1),
    "bits": (None, None),
    "ranges": (0, 1),
    "range_bounds": (0, 1),
    "alibi_slopes": (0, 1),
    "sink_logits": (None, 0),
    "lefts": (None, 0),
    "sinks": (None, 0),
    "cu_seqlens_q": (None, None),
    "cu_seqlens_k": (None, None),
}
_SHARD_OFFSET = 2**40


def cut_options(call: Call, cut: Callable[[Tensor, int | None, int | None], Tensor]) -> Call:
    """Replaces each tensor option by `cut(option, its batch dimension, its head dimension)`.

    The head dimension of a mask's part may run over the key heads.
    """
    parts: dict[str, Any] = {}
    for name, (batch_dim, head_dim) in _OPTION_DIMS.items():
        option = getattr(call, name)
        if option is not None:
            parts[name] = cut(option, batch_dim, head_dim)
    return call._replace(**parts)


def pick(tensor: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """`index_select`, but a view where it can be, with no indices on the device and a backward pass that repeats."""
    first, count = indices[0] if indices else 0, len(indices)
    if count == tensor.shape[dim] and list(indices) == list(range(count)):
        return tensor
    if list(indices) == list(range(first, first + count)):
        return tensor.narrow(dim, first, count)
    slices = tensor.unbind(dim)
    return torch.stack([slices[index] for index in indices], dim)


def key_heads(heads: Sequence[int], group_size: int) -> list[int]:
    """The key heads that go with these rising query heads, repeated so that each serves equally many of them."""
    read = [head // group_size for head in heads]
    served = 0
    for key_head in read:
        served = math.gcd(served, read.count(key_head))
    return read[:: served or 1]


def with_own_dropout(call: Call, shard: int) -> Call:
    """Every shard counts its batch entries and heads from 0, so shards that shared a state would share a mask."""
    if call.seed_offset is None or shard == 0:
        return call
    seed, offset = call.seed_offset.unbind()
    return call._replace(seed_offset=torch.stack((seed, offset + shard * _SHARD_OFFSET)))
