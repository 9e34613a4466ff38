"""Summaries and the choice of a decoding step's blocks as their definitions read, in float64."""

import math
from fractions import Fraction

import torch

import sparsetile
from sparsetile.ops.attention.mask_building.lists import in_order
from tests.poison import poison_free_memory

PLACES = ("block_table", "cache_rows", "cache_starts")


def summaries_of(k_cache):
    spans = k_cache.double().split(16, 1)
    return torch.stack([torch.cat((span.amin(1), span.amax(1)), -1) for span in spans], 1)


def places_of(scene, names=PLACES):
    return {name: scene.keywords[name] for name in names if name in scene.keywords}


def _gaps(q, keys, start, blocks, size):
    """For one KV head: how far each block's bound is below the highest, for the query that it is nearest to."""
    bounds = []
    for block in blocks:
        first, end = (start + block * size) // 16 * 16, start + (block + 1) * size
        spans = [keys[at : at + 16] for at in range(first, end, 16)]
        each = [torch.maximum(q * span.amin(0), q * span.amax(0)).sum(1) for span in spans]
        bounds.append(torch.stack(each).amax(0))
    bounds = torch.stack(bounds)
    return (bounds.amax(0) - bounds).amin(1)


def check_mask(mask, scene, top_k=64, share=0.1, block_size=64, local_tokens=128):
    """Against the scene's cache as it is now, and its lengths with the new tokens."""
    cache, kept = scene.caches[0].double().cpu(), mask.to_dense().cpu()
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
                gaps = _gaps(q.flatten(0, 1), cache[scene.slots(b, 0, end)][:, head], start, others, block_size)
                chosen = torch.tensor([block in found for block in others])
                assert gaps[chosen].max() <= gaps[~chosen].min() + 1e-4 * (1 + gaps.max()), (b, head, found, gaps)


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
    assert summaries.dtype == k_cache.dtype and torch.equal(summaries.double()[whole], expected[whole])
