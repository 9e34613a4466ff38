"""Inputs for `select_blocks`, and its results held against the oracle."""

import math

import pytest
import torch

import sparsetile
from sparsetile.ops.attention.mask_building.lists import in_order
from sparsetile.ops.attention.mask_parts import BAD_ROW, keep_as_bytes
from tests.ops.attention.selection import oracle
from tests.poison import poison_free_memory

both_methods = pytest.mark.parametrize("method", ["antidiagonal", "pooled"])


def draw(device, queries, keys, *, batch=1, heads=(1, 1), dim=16, dtype=torch.float16):
    """q and k. Runs of 16 tokens share a direction, so that masses differ widely under both estimators."""

    def tokens(length, count):
        shared = torch.randn(batch, math.ceil(length / 16), count, dim).repeat_interleave(16, 1)[:, :length]
        return (1.5 * (shared + torch.randn_like(shared))).to(device, dtype)

    return tokens(queries, heads[0]), tokens(keys, heads[1])


def draw_packed(device, lengths_q, lengths_k, spare=0, **shape):
    """q, k and the keywords that pack them. `spare` tokens of NaN follow the last sequence."""
    tensors = [x[0] for x in draw(device, sum(lengths_q) + spare, sum(lengths_k) + spare, **shape)]
    packing = {}
    for side, x, lengths in zip("qk", tensors, (lengths_q, lengths_k), strict=True):
        x[sum(lengths) :] = torch.nan
        packing[f"cu_seqlens_{side}"] = torch.tensor([0, *lengths], device=device).cumsum(0)
        packing[f"max_seqlen_{side}"] = max(lengths)
    return *tensors, packing


def _with_scores(result, options):
    """The mask, and each sequence's scores or None."""
    if not options.pop("return_scores", False):
        return result, [None] * result.shape[0]
    assert result[1].shape == result[0].shape and result[1].dtype == torch.float32
    return result


def check(q, k, packing=None, *, slack=oracle.SLACK, select=sparsetile.select_blocks, **options):
    """Selects, checks every row of every sequence, and returns the mask's bool tensor."""
    poison_free_memory(q.device)
    mask, scores = _with_scores(select(q, k, **(packing or {}), **options), options)
    lengths = (packing["max_seqlen_q"], packing["max_seqlen_k"]) if packing else (q.shape[1], k.shape[1])
    blocks = [math.ceil(length / size) for length, size in zip(lengths, mask.block_size, strict=True)]
    if packing:
        q, k = (x.tensor_split(packing[f"cu_seqlens_{side}"].tolist())[1:-1] for side, x in (("q", q), ("k", k)))
    assert mask.shape[0] == len(q) and list(mask.shape[2:]) == blocks
    options = {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in options.items()}
    assert (keep_as_bytes(mask.parts) <= 1).all()
    assert not mask.parts.listed or torch.equal(mask.keep, in_order(mask.keep))
    assert (mask.to_dense().sum(3) <= (mask.parts.mask_width or blocks[1])).all()
    for *sequence, own in zip(mask.to_dense(), q, k, scores, strict=True):
        oracle.check_sequence(*sequence, scores=own, slack=slack, **options)
    return mask.to_dense()


def select_from_cache(scene, select=None, **options):
    """`scene` is one of the tests of the KV cache, and appends nothing."""
    poison_free_memory(scene.device)
    given = {name: value for name, value in scene.keywords.items() if name != "v_scale"}
    given["cache_seqlens"] = scene.cache_seqlens
    return (select or sparsetile.select_blocks)(scene.q, scene.caches[0], **given | options)


def check_cache(scene, **options):
    """Selects, checks every row of every sequence, and returns the mask."""
    mask, scores = _with_scores(select_from_cache(scene, **options), options)
    scale = scene.keywords.get("k_scale")
    assert (keep_as_bytes(mask.parts) <= 1).all()
    q = scene.q.flatten(0, -3)[: sum(scene.queries)].double()
    if scale is not None:
        scales = torch.as_tensor(scale, device=q.device).reshape(-1, 1)
        q = q * scales.repeat_interleave(q.shape[1] // len(scales), 0)
    for b, (keep, queries) in enumerate(zip(mask.to_dense(), q.split(scene.queries), strict=True)):
        keys = scene.caches[0][scene.slots(b, 0, scene.lengths[b])]
        oracle.check_sequence(keep, queries, keys, scores=scores[b], **options)
    return mask


def assert_spoiled(mask, clean, sequences):
    """These sequences begin with marked rows and keep nothing. The others have the blocks of `clean`."""
    clean = clean.clone()
    clean[sequences] = False
    assert torch.equal(mask.to_dense(), clean)
    marked = keep_as_bytes(mask.parts) == BAD_ROW
    assert marked[sequences, :, :1].all()
    marked[sequences] = False
    assert not marked.any()


def planted(device, masses, queries=16):
    """Blocks of 16 keys that have these relative masses at `scale=1`, for every query and both estimators."""
    k = torch.tensor(masses, device=device).log().repeat_interleave(16)
    return k.new_ones(1, queries, 1, 1), k.view(1, -1, 1, 1)
