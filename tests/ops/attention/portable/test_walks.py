"""Walks under ranges, bits and lists: several legs, splits, gaps, and what they cost."""

import math

import pytest
import torch
import torch.utils._pytree as pytree

import sparsetile
from sparsetile import BlockMask
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene
from tests.ops.attention.oracle import check_attention, check_results, evaluate, library_attention

pytest.importorskip("triton")
pytestmark = [pytest.mark.parametrize("backend", ["portable"], indirect=True), pytest.mark.usefixtures("backend")]

BLOCK = 16  # A leg then spans 1,024 tokens.


def qkv(queries, keys, device):
    return [torch.randn(1, length, 1, 16, dtype=torch.float16, device=device) for length in (queries, keys, keys)]


def ranges(starts, ends, keys, block=BLOCK):
    with sparsetile.use_backend("torch"):
        return BlockMask.from_ranges(starts, ends, keys, block_size=block)


@pytest.mark.parametrize(("queries", "keys"), [(20, 1100), (1100, 20)])
def test_a_walk_of_several_legs(device, queries, keys):
    i = torch.arange(queries, device=device)
    check_attention(*qkv(queries, keys, device), block_mask=ranges(i % 3, keys - i % 2, keys))


@pytest.mark.parametrize("columns", [32, 256, 290])
def test_a_window_over_a_long_row_of_bytes(device, columns):
    mask = BlockMask.from_dense(torch.rand(2, columns, device=device) < 0.6, BLOCK)
    check_attention(*qkv(32, columns * BLOCK, device), block_mask=mask, window=(700, 0), sink_tokens=40, backward=False)


def test_nan_between_the_ranges_of_neighbouring_queries(device):
    clean = q, k, v = qkv(20, 100, device)
    starts = torch.arange(20, device=device) % 2 * 80
    mask, unused = ranges(starts, starts + 9, 100), (torch.arange(100, device=device) // BLOCK % 5 > 0)[:, None, None]
    k, v = k.masked_fill(unused, math.nan), v.masked_fill(unused, math.nan)
    check_results(evaluate(library_attention, q, k, v, block_mask=mask), *clean, block_mask=mask)


def test_the_gradient_of_a_huge_bias_under_lists_and_ranges(device):
    i, lists = torch.arange(32, device=device), torch.tensor([[[[0, 2], [1, 3]]]], dtype=torch.int32, device=device)
    mask = BlockMask(lists, BLOCK, mask_q=32, mask_k=64) & ranges(i // 2, i + 30, 64)
    bias = torch.full((1, 1, 32, 64), -1e30, device=device)  # It leaves every visible key the same weight.
    (q, k, v), seen = qkv(32, 64, device), mask.to_tokens(32, 64)
    results = evaluate(library_attention, q, k, v, bias=bias, block_mask=mask)
    with sparsetile.use_backend("torch"):
        expected = evaluate(library_attention, q, k, v, bias=bias.masked_fill(~seen, -math.inf))
    torch.testing.assert_close(results, expected, rtol=1e-2, atol=1e-2)


def test_a_missing_page_spoils_only_the_queries_whose_ranges_hold_it(device, unchecked):
    scene = Scene(device, [1100], 1104, queries=2, new=0, page_size=16)
    starts = torch.tensor([500, 900], device=device)
    mask = ranges(starts * 0, 5, 1104, 64) | ranges(starts, starts + 150, 1104, 64)
    out, _ = scene.check(block_mask=mask)
    scene.keywords["block_table"][0, 1:31] = -1
    assert torch.equal(scene.run(block_mask=mask)[0], out)
    scene.keywords["block_table"][0, 60], out[0, 1] = -1, math.nan
    with noting("block_table"):
        spoiled = scene.run(block_mask=mask)[0]
    torch.testing.assert_close(spoiled, out, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts calls in the interpreter")
def test_gaps_take_no_leg_and_whole_tiles_no_masking(monkeypatch):
    from sparsetile.ops.attention.portable import forward_kernels, walk

    calls = []
    for module, name in ((walk, "classify"), (forward_kernels, "visible_pairs"), (forward_kernels, "absorb")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, f=function, n=name: calls.append(n) or f(*given))
    zeros, keys = torch.zeros(32, dtype=torch.int32), 8000
    mask = ranges(zeros, 64, keys, 64) | ranges(zeros + 7700, 7936, keys, 64)
    sparsetile.attention(*qkv(32, keys, "cpu"), block_mask=mask)
    assert [calls.count(name) for name in ("classify", "visible_pairs", "absorb")] == [2, 1, 5]


@pytest.mark.parametrize(("planes", "pack"), [(1, 4), (2, 4), (8, 1)])
def test_heads_that_share_a_plane_share_a_tile(launches, planes, pack):
    q, k = torch.zeros(1, 1, 8, 16, dtype=torch.float16), torch.zeros(1, 512, 2, 16, dtype=torch.float16)
    sparsetile.attention(q, k, k, block_mask=ranges(torch.zeros(planes, 1, dtype=torch.int32), 99, 512))
    assert launches[0].arguments["layout"].pack == pack


@pytest.mark.parametrize("listed", [False, True])
def test_a_long_mask_takes_no_array_of_all_blocks(launches, listed):
    tokens, rows = 2**18, 2**18 // BLOCK
    if listed:
        lists = torch.arange(rows, dtype=torch.int32).view(1, 1, rows, 1)
        mask = BlockMask(lists, BLOCK, mask_q=tokens, mask_k=tokens)
    else:
        mask = ranges(0, torch.arange(tokens), tokens)
    q = torch.zeros(1, tokens, 1, 8, dtype=torch.float16, requires_grad=True)
    sparsetile.attention(q, q, q, block_mask=mask).backward(q)
    leaves = pytree.tree_leaves([launch.arguments for launch in launches])
    assert len(launches) == 3
    assert max(x.numel() for x in leaves if isinstance(x, torch.Tensor)) == q.numel()
