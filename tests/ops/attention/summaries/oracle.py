"""Summaries and the choice of a decoding step's blocks as their definitions read, in float64."""

import math
from fractions import Fraction

import torch
import torch.nn.functional as F

import sparsetile
from sparsetile.ops.attention.mask_building.lists import in_order
from tests.poison import poison_free_memory

PLACES = ("block_table", "cache_rows", "cache_starts")


def _class_norms(x):
    return torch.stack([x[..., first::16].norm(dim=-1) for first in range(16)], -1)


def summaries_of(k_cache):
    """A short last span repeats its last slot."""
    slots = torch.arange(math.ceil(k_cache.shape[1] / 16) * 16).clamp(max=k_cache.shape[1] - 1)
    keys = k_cache.double()[:, slots].unflatten(1, (-1, 16))
    offsets = keys - keys.mean(2, keepdim=True)
    weights = F.normalize(offsets.norm(dim=4, keepdim=True) ** 4, 1, 2, eps=1e-300)
    spreads = _class_norms(offsets).norm(dim=2) / math.sqrt(16 * math.ceil(keys.shape[4] / 16))
    return torch.cat((keys.mean(2) + (weights * offsets).sum(2), spreads), -1)


def places_of(scene, names=PLACES):
    return {name: scene.keywords[name] for name in names if name in scene.keywords}


def _gaps(q, summaries, start, blocks, size):
    """For one KV head: how far each block's estimate is below the highest, for the query that it is nearest to.

    Also returns the largest part that the spreads have in an estimate.
    """
    spreads = summaries[:, -16:] @ _class_norms(q).T
    each = summaries[:, :-16] @ q.T + spreads
    spans = [slice((start + block * size) // 16, math.ceil((start + (block + 1) * size) / 16)) for block in blocks]
    estimates = torch.stack([each[some].amax(0) for some in spans])
    return (estimates.amax(0) - estimates).amin(1), max(spreads[some].max() for some in spans)


def check_mask(mask, scene, top_k=40, share=0.5, block_size=64, local_tokens=128):
    """Against the scene's cache as it is now, and its lengths with the new tokens."""
    cache, kept = scene.caches[0], mask.to_dense().cpu()
    assert_current(summaries := sparsetile.summarize_keys(cache), cache)
    summaries = summaries.double().cpu()
    assert mask.shape == (len(scene.q), cache.shape[2], 1, math.ceil(scene.capacity / block_size))
    assert mask.parts.listed and (mask.keep >= 0).all() and torch.equal(mask.keep, in_order(mask.keep))
    for b, (start, end) in enumerate(zip(scene.starts, scene.ends(), strict=True)):
        blocks, latest = math.ceil((end - start) / block_size), local_tokens + scene.q.shape[1] - 1
        forced = {key // block_size for key in range(end - start) if key == 0 or key >= end - start - latest}
        others = sorted(set(range(blocks)) - forced)
        count = min(blocks, max(top_k, math.ceil(Fraction(str(share)) * blocks), len(forced)))
        for head, q in enumerate(scene.q[b].double().cpu().chunk(cache.shape[2], 1)):
            found = set(kept[b, head, 0].nonzero()[:, 0].tolist())
            assert len(found) == count and forced <= found <= set(range(blocks)), (b, head, found)
            if len(forced) < count < blocks:
                pages, slots = scene.slots(b, 0, end)
                own = summaries[pages, slots // 16][::16, head]
                gaps, spread = _gaps(q.flatten(0, 1), own, start, others, block_size)
                slack = 1e-4 * (1 + gaps.max()) + spread * torch.finfo(scene.q.dtype).eps  # Kernels round q's norms.
                chosen = torch.tensor([block in found for block in others])
                assert gaps[chosen].max() <= gaps[~chosen].min() + slack, (b, head, found, gaps)


def select(scene, summaries, **options):
    poison_free_memory(scene.device)
    lengths = scene.cache_seqlens + scene.new[0]
    return sparsetile.select_decoding_blocks(scene.q, scene.caches[0], summaries, lengths, **places_of(scene) | options)


def check_step(scene, attend=True, **options):
    """Chooses before the append, attends, and updates the summaries."""
    cache = scene.caches[0]
    summaries = sparsetile.summarize_keys(cache)
    mask = select(scene, summaries, **options)
    check_mask(mask, scene, **options)
    if attend:
        scene.check(block_mask=mask, causal=True)
    elif "k" in scene.keywords:
        cache.copy_(scene.appended_caches()[0])
    if new := scene.new[0]:
        places = places_of(scene, PLACES[:2])
        sparsetile.update_summaries(summaries, cache, cache_seqlens=scene.cache_seqlens + new, new_tokens=new, **places)
    assert_current(summaries, cache)
    return mask


def assert_current(summaries, k_cache):
    """Only spans without unused slots mean anything."""
    expected = summaries_of(k_cache)
    whole = ~expected.isnan().any(-1)
    assert summaries.dtype == k_cache.dtype
    assert_rounded(summaries.double()[whole], expected[whole], k_cache.dtype)


def assert_rounded(found, expected, dtype):
    limits = torch.finfo(dtype)
    in_sums = 1e-5 * expected.abs().amax(-1, keepdim=True)
    assert ((found - expected).abs() <= limits.eps * (expected.abs() + limits.tiny) + in_sums).all()
