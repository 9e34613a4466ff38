"""Results repeat, on problems large enough that each SM takes many tiles and races would show."""

import pytest
import torch

from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, KERNELS, assert_alike, assert_same, on
from tests.poison import poison_free_memory

ALWAYS_REPEAT = ("out", "lse", "dk", "dv")


def repeats(inputs, count, **options):
    """The results of `count` runs, each with NaN in freed memory, and little other work between them."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    upstream = torch.randn_like(leaves[0])
    for _ in range(count):
        poison_free_memory(upstream.device)
        out, lse = library_attention(*leaves, *inputs[3:], **options)
        yield dict(
            zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *torch.autograd.grad(out, leaves, upstream)), strict=True)
        )


def check_many_times(inputs, **options):
    check_attention(*inputs, **options)
    runs = repeats(inputs, 10, **options)
    first = next(runs)
    for again in runs:
        assert_same(again, first, None if options.get("deterministic") else ALWAYS_REPEAT)
        assert_alike(again["dq"], first["dq"])


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
@pytest.mark.parametrize(
    ("block", "share", "causal"),
    [
        (None, 1, False),
        (None, 1, True),
        (128, 0.5, True),
        (128, 0.1, False),
        (64, 0.3, True),
        (64, 0.05, False),
        ((128, 64), 0.3, False),
        ((64, 128), 0.3, False),
    ],
    ids=str,
)
def test_many_more_tiles_than_sms(make, always_fused, block, share, causal, deterministic):
    mask = block and make.mask(520, 700, block=block, planes=(6, 16), share=share)
    inputs = make.qkv(520, 700, batch=6, heads=16, key_heads=4)
    check_many_times(inputs, block_mask=mask, causal=causal, deterministic=deterministic)


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("pattern", ["diagonal", "first column", "first row"])
def test_lists_of_one_block(make, block, pattern, deterministic):
    index = torch.arange(640 // block)
    rows, columns = torch.meshgrid(index, index, indexing="ij")
    keep = {"diagonal": rows == columns, "first column": columns == 0, "first row": rows == 0}[pattern]
    inputs = make.qkv(640, batch=6, heads=16)
    check_many_times(inputs, block_mask=make.mask_of(keep.tolist(), block), deterministic=deterministic)


@on(*HOPPER)
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
def test_many_ragged_tiles_with_every_option(make, deterministic):
    queries, keys = [900, 0, 1, 515, 64, 1000, 129, 300], [1000, 70, 640, 515, 0, 333, 128, 1]
    mask = make.mask(1000, block=64, planes=(8, 16))
    limits = {"window": (make.ints([-1, 300, 0, 64] * 4), 0), "sink_tokens": 70}
    inputs = make.packed(queries, keys, heads=16, spare=5)
    check_many_times(inputs, block_mask=mask, deterministic=deterministic, **limits, **make.score_options(16))


@on(*HOPPER)
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("long_side", ["keys", "queries"])
def test_lists_of_hundreds_of_blocks(make, block, long_side):
    queries, keys = (200, 70_001) if long_side == "keys" else (70_001, 200)
    mask = make.mask(queries, keys, block=block, planes=(2,))
    check_attention(*make.qkv(queries, keys, batch=1, heads=2), block_mask=mask)


@on(*KERNELS)
@pytest.mark.parametrize("deterministic", [False, True], ids=["ordinary", "deterministic"])
def test_500_backward_runs(make, deterministic):
    runs = repeats(make.qkv(700, 900), 500, block_mask=make.mask(700, 900), deterministic=deterministic)
    first = next(runs)
    for again in runs:
        assert again["dq"].isfinite().all()
        assert all(torch.equal(again[name], first[name]) for name in (first if deterministic else ALWAYS_REPEAT))


@on("torch", "torch-cuda", "portable", *HOPPER)
@pytest.mark.parametrize("switch", ["argument", "pytorch"])
def test_deterministic_mode(make, switch):
    length = 130 if make.interpreted else 900
    inputs, options = make.qkv(length), {"block_mask": make.mask(length), "deterministic": switch == "argument"}
    shape = (make.batch, make.heads, length, length) if make.backend == "hopper" else (length,)
    options["bias"] = make.randn(*shape, dtype=torch.float32)  # Hopper sums a broadcast one's gradient in any order.
    torch.use_deterministic_algorithms(switch == "pytorch")
    try:
        first, second = (evaluate(library_attention, *inputs, **options) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(second, first)
    check_results(first, *inputs, **options)


@on(*HOPPER)
@pytest.mark.parametrize("options", ["none", "dropout", "all"])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_fused_backward(make, always_fused, packed, options):
    queries, keys = [900, 0, 1, 515, 64, 1000, 129, 300], [1000, 70, 640, 515, 0, 333, 128, 1]
    inputs = make.packed(queries, keys, heads=16, spare=5) if packed else make.qkv(1000, batch=8, heads=16, key_heads=4)
    chosen = make.score_options(16) if options != "none" else {}
    if options == "dropout":
        chosen = {name: chosen[name] for name in ("dropout", "seed_offset")}
    limits = {"window": (make.ints([-1, 300, 0, 64] * 4), 0), "sink_tokens": 70}
    check_many_times(inputs, block_mask=make.mask(1000, block=128, planes=(8, 16)), **limits, **chosen)


@on(*HOPPER)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_long_dense_sequences(make, packed, causal):
    """At head dim 64 these take the forward kernel with three warpgroups."""
    if packed:
        inputs = make.packed([6100, 0, 3300], [1000, 5, 3301], heads=4, spare=5)
    else:
        inputs = make.qkv(3100, 2000, batch=2, heads=6, key_heads=2)
    check_many_times(inputs, causal=causal)


@on(*HOPPER)
def test_packed_tensors_with_nothing_mapped_around_them(make):
    """Each copy starts an allocation of its own, so a read outside it faults."""
    inputs = make.packed([3000, 0, 77, 1000], [1, 50, 3000, 1026], heads=64, spare=5)
    first = next(repeats(inputs, 1))["out"]
    for _ in range(10):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(next(repeats([x.clone() for x in inputs[:3]] + list(inputs[3:]), 1))["out"], first)
