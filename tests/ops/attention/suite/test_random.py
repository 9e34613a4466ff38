"""Seeded random problems against the oracle. A failure prints what was drawn, and its test id repeats it."""

import random
from dataclasses import replace

import pytest
import torch

from tests.ops.attention.oracle import check_attention
from tests.ops.attention.suite.problems import HOPPER, on


def draw_length(rng, longest):
    near_a_tile = rng.randrange(64, longest, 64) + rng.randint(-1, 1)
    return rng.choice([rng.randint(2, 20), rng.randint(2, longest), rng.randint(2, longest), near_a_tile])


def draw_limits(rng, make, heads, longest):
    def per_head_or_shared(choices):
        return make.ints(rng.choices(choices, k=heads)) if rng.random() < 0.4 else rng.choice(choices)

    limits = {"causal": rng.random() < 0.5}
    if rng.random() < 0.5:
        left = per_head_or_shared([-1, 1, 63, 128, rng.randint(1, longest)])
        limits["window"] = (left, rng.choice([None, 0, rng.randint(1, longest)]))
        limits["sink_tokens"] = per_head_or_shared([0, 1, 64, rng.randint(1, longest)])
    return limits


def draw_score_options(rng, make, scores_shape):
    """The kernels are compiled for each set of options, so they get none or all."""
    options = make.score_options(scores_shape[1])
    if make.device.type == "cuda":
        return options if rng.random() < 0.3 else {}
    for names in (["softcap"], ["alibi_slopes"], ["sink_logits"], ["dropout", "seed_offset"]):
        if rng.random() < 0.6:
            options = {name: value for name, value in options.items() if name not in names}
    if rng.random() < 0.4:
        shape = [rng.choice([1, size]) for size in scores_shape[:3]] + [scores_shape[3]]
        options["bias"] = make.randn(*shape) if rng.random() < 0.7 else make.flags(*shape, share=0.8)
    return options


def check_random_problem(make, seed, longest, blocks, dims):
    rng = random.Random(f"{seed} {make.dim}")
    make = replace(make, generator=torch.Generator().manual_seed(seed))
    most = 2 if make.interpreted else 3
    batch, key_heads = rng.randint(1, most), rng.randint(1, most - 1)
    heads = key_heads * rng.randint(1, most)
    sizes = {"heads": heads, "key_heads": key_heads, "dim": rng.choice(dims), "dim_v": rng.choice(dims)}
    if rng.random() < 0.4:
        lengths = [[rng.choice([0, 1, draw_length(rng, longest)]) for _ in range(batch - 1)] for _ in "qk"]
        place = rng.randrange(batch)
        for side in lengths:
            side.insert(place, draw_length(rng, longest))
        inputs = make.packed(*lengths, spare=rng.choice([0, 3]), **sizes)
        queries, keys = inputs[-2:]
    else:
        lengths = queries, keys = draw_length(rng, longest), draw_length(rng, longest)
        inputs = make.qkv(queries, keys, batch=batch, **sizes)
    options = draw_limits(rng, make, heads, longest) | draw_score_options(rng, make, (batch, heads, queries, keys))
    options |= {"through_lse": rng.random() < 0.3, "deterministic": rng.random() < 0.3}
    if rng.random() < 0.7:
        planes, block = (rng.choice([1, batch]), rng.choice([1, heads])), (rng.choice(blocks), rng.choice(blocks))
        options["block_mask"] = make.mask(queries, keys, block=block, planes=planes, share=rng.choice([0.3, 0.6, 0.9]))
    print(batch, lengths, sizes, options)
    check_attention(*inputs, **options)


@on("torch")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("seed", range(60))
def test_torch(make, dtype, seed):
    seed += 1000 * (dtype == torch.float64)
    check_random_problem(replace(make, dtype=dtype), seed, 400, [16, 32, 64, 128, 192], range(1, 50))


@on("portable")
@pytest.mark.parametrize("seed", range(4 if torch.cuda.is_available() else 12))
def test_portable(make, seed):
    check_random_problem(make, seed, 130 if make.interpreted else 700, [32, 64, 128], range(8, 65))


@on(*HOPPER)
@pytest.mark.parametrize("seed", range(100))
def test_hopper(make, seed):
    check_random_problem(make, seed, 900, [64, 128, 128, 192, 256], range(make.dim - 56, make.dim + 1, 8))
