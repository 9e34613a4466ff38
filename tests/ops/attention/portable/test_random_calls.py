"""Seeded random mixtures of every option, at lengths that span several tiles."""

import random
from itertools import accumulate

import pytest
import torch

from sparsetile import BlockMask
from sparsetile.ops.attention.call import SINKS_ONLY
from tests.ops.attention.oracle import check_attention

pytestmark = pytest.mark.parametrize("backend", ["portable"], indirect=True)


def random_options(rng, batch, heads, queries, keys, device):
    """Each option of the scores and the window, with a chance of about one in three."""
    sides = rng.choice([(16, 32), (32, 16), (64, 64), (64, 128), (128, 64), (192, 192)])
    blocks = (rng.choice([1, batch]), rng.choice([1, heads]), -(-queries // sides[0]), -(-keys // sides[1]))
    lefts = torch.tensor(rng.choices([-1, SINKS_ONLY, 0, 70, 2**31 - 1], k=heads), dtype=torch.int32, device=device)
    choices = {
        "block_mask": BlockMask.from_dense(torch.rand(blocks, device=device) < 0.6, sides),
        "causal": True,
        "window": (rng.choice([0, 20, 150, lefts]), rng.choice([None, 0, 40])),
        "sink_tokens": rng.choice([3, 70, torch.randint(90, (heads,), device=device)]),
        "scale": rng.choice([-0.2, 0.1]),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(batch, heads, device=device) / 50,
        "sink_logits": torch.randn(heads, device=device),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.4}


def check_random_call(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, (heads, kv_heads) = rng.choice([torch.float16, torch.float16, torch.float32]), rng.choice([(2, 1), (2, 2)])
    dim, dim_v = rng.choice([(16, 16), (5, 40), (72, 24)])
    limit = 130 if dtype == torch.float32 else 300
    lengths = [[rng.randint(1, limit) for _ in range(2)] for _ in "qk"]
    longest = [max(side) for side in lengths]
    if rng.random() < 0.5:
        packing, (shape_q, shape_k) = (), [(2, n) for n in longest]
    else:
        starts = [torch.tensor([0, *accumulate(side)], device=device) for side in lengths]
        packing, (shape_q, shape_k) = (*starts, *longest), [(sum(side) + 2,) for side in lengths]
    shapes = (*shape_q, heads, dim), (*shape_k, kv_heads, dim), (*shape_k, kv_heads, dim_v)
    q, k, v = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    options = random_options(rng, 2, heads, *longest, device)
    if rng.random() < 0.4:
        bias = torch.randn([rng.choice([1, size]) for size in (2, heads, *longest)], dtype=dtype, device=device)
        options["bias"] = bias if rng.random() < 0.8 else bias > -1
    if rng.random() < 0.3:
        options |= {"dropout": 0.17, "seed_offset": torch.randint(2**62, (2,))}
    check_attention(q, k, v, *packing, through_lse=rng.random() < 0.5, **options)


@pytest.mark.parametrize("seed", range(6))
def test_random_call(backend, device, seed):
    check_random_call(seed, device)
