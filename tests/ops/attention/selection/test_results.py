"""The masks of every back end, against the oracle and against cases worked out by hand."""

import random

import pytest
import torch

import sparsetile
from sparsetile.ops.attention.selection import torch as torch_backend
from sparsetile.ops.attention.selection.portable import tiling
from sparsetile.runtime.operation import forget_plans
from tests.ops.attention.masks import short_lists
from tests.ops.attention.oracle import check_forward
from tests.ops.attention.selection.scenes import both_methods, check, draw, draw_packed, planted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

SHARED = {"share_heads": True, "return_scores": True}

# Queries, keys, the shape of the inputs, and the options.
CASES = {
    "defaults": (300, 700, {}, {}),
    "batch and groups": (100, 300, {"batch": 2, "heads": (4, 2)}, {"block_size": (128, 32), "top_p": 0.6}),
    "causal": (321, 321, {}, {"causal": True, "block_size": (64, 16), "top_p": 0.8}),
    "fewer queries": (70, 500, {"dim": 72}, {"causal": True, "block_size": 32, "stride": 8, "top_p": 0.7}),
    "more queries": (400, 150, {"dim": 31}, {"causal": True, "block_size": (64, 16), "top_k": 7}),
    "blocks of 192": (400, 1500, {"dtype": torch.float32}, {"block_size": 192, "top_p": 0.5, "scale": -0.4}),
    "wide blocks": (20, 9000, {}, {"block_size": (16, 2048), "stride": 8, "top_k": 2}),
    "a cap": (64, 600, {"dim": 256}, {"block_size": 32, "top_p": 0.8, "top_k": 5}),
    "the widest heads": (20, 100, {"dim": 512}, {"block_size": 16, "top_k": 3}),
    "whole groups": (160, 320, {"dim": 24}, {"causal": True, "block_size": 32, "top_k": 5}),
    "one query": (1, 333, {}, {"causal": True, "block_size": 16, "top_p": 0.7}),
    "no lookahead": (321, 321, {}, {"causal": True, "block_size": (64, 16), "top_k": 9, "lookahead": False}),
    "none in a chunk": (70, 500, {}, {"causal": True, "block_size": 32, "top_p": 0.7, "lookahead": False}),
    "none, not causal": (129, 203, {}, {"block_size": (64, 32), "stride": 8, "top_p": 0.6, "lookahead": False}),
    "a share for each head": (32, 400, {"heads": (3, 1)}, {"block_size": 32, "top_p": [0.3, 1.0, 0.8]}),
    "a cap for each head": (32, 400, {"heads": (3, 1)}, {"block_size": 32, "top_k": [1, 99, 4], "causal": True}),
    "shared heads": (40, 200, {"batch": 2, "heads": (4, 2)}, {**SHARED, "block_size": 32, "top_p": [0.5, 0.8]}),
    "scores of more queries": (150, 70, {"heads": (2, 1)}, {**SHARED, "block_size": (64, 16), "causal": True}),
}


@both_methods
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(backend, device, method, name):
    queries, keys, shape, options = CASES[name]
    check(*draw(device, queries, keys, **shape), method=method, **options)


@both_methods
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_types(device, method, dtype):
    check(*draw(device, 300, 900, heads=(4, 2), dim=64, dtype=dtype), method=method, causal=True, block_size=64)


@both_methods
@pytest.mark.parametrize(("causal", "lookahead"), [(False, True), (True, True), (True, False)])
def test_packed_sequences(backend, device, method, causal, lookahead):
    q, k, packing = draw_packed(device, [70, 0, 1, 20, 100], [333, 40, 100, 0, 50], spare=5)
    packing["max_seqlen_k"] += 1000
    options = {"method": method, "causal": causal, "lookahead": lookahead, "return_scores": causal}
    check(q, k, packing, block_size=(64, 16), top_p=0.7, **options)


LISTED = {
    "no more than top_k": (40, 500, {"block_size": 32, "top_k": 4}),
    "a cap": (40, 700, {"block_size": 32, "top_k": 5, "top_p": 0.5}),
    "causal": (330, 530, {"block_size": (64, 16), "top_k": 8, "causal": True}),
    "forced blocks above top_k": (130, 457, {"block_size": (64, 16), "top_k": 1, "causal": True}),
    "no lookahead": (70, 500, {"block_size": 32, "top_k": 4, "causal": True, "lookahead": False}),
    "a cap for each head": (40, 700, {"block_size": 32, "top_k": [5, 2]}),
}


@pytest.mark.parametrize("name", LISTED)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_lists_hold_the_blocks_that_bytes_do(backend, device, name, packed):
    (queries, keys, options), packing = LISTED[name], {}
    options = options | {"method": "pooled" if packed else "antidiagonal"}
    q, k = draw(device, queries, keys, heads=(2, 1))
    if packed:
        q, k, packing = draw_packed(device, [33, 0, queries], [20, 5, keys], spare=3, heads=(2, 1))
    with short_lists():
        mask = sparsetile.select_blocks(q, k, **packing, **options)
    assert mask.parts.listed
    assert torch.equal(check(q, k, packing, select=lambda *_, **__: mask, **options), check(q, k, packing, **options))


def test_a_list_from_a_row_longer_than_the_registers_hold(backend, device):
    masses = torch.ones(1200)
    masses[[3, 511, 512, 700, 1199]] = 9
    mask = sparsetile.select_blocks(
        *planted(device, masses.tolist()), method="pooled", block_size=16, scale=1.0, top_k=7
    )
    assert mask.keep.flatten().tolist() == [0, 1, 3, 511, 512, 700, 1199]


def test_a_list_that_sees_nan_keeps_all_it_sees_or_is_marked(backend, device):
    q, k = planted(device, [1.0] * 12, queries=192)
    k[0, 20] = torch.nan
    with short_lists():
        lists = sparsetile.select_blocks(q, k, method="pooled", block_size=16, causal=True, top_k=3).keep[0, 0]
    assert lists[2].tolist() == [0, 1, 2] and (lists[3:] == -1).all()


@pytest.mark.parametrize("top_k", [2, 5], ids=["lists", "bytes"])
def test_packed_attention_takes_the_mask(device, top_k):
    q, k, packing = draw_packed(device, [300, 0, 70], [450, 9, 760], heads=(4, 2), dim=64)
    with short_lists():
        mask = sparsetile.select_blocks(q, k, **packing, causal=True, top_k=top_k, block_size=64)
    inputs = q, k, k, *(packing[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk")
    prefix = sparsetile.BlockMask.from_ranges(0, torch.full((300,), 99, device=device), 760, block_size=64)
    for each in (mask, mask | mask | prefix):
        assert each.needs_causal
        out = sparsetile.attention_varlen(*inputs, block_mask=each, causal=True)
        check_forward(out, None, *inputs, block_mask=each, causal=True)


@both_methods
@pytest.mark.parametrize("lookahead", [True, False])
def test_work_in_many_pieces(backend, device, method, lookahead, monkeypatch, request):
    monkeypatch.setattr(torch_backend, "_CHUNK", 1)
    monkeypatch.setattr(tiling, "workspace_values", lambda call: 1)
    for name in ("hopper", "large", "small", "modest"):
        monkeypatch.setitem(tiling._TILINGS, name, (tiling.Tiling(16, 16, 4, 1), 16))
    forget_plans()
    request.addfinalizer(forget_plans)
    queries, block = (500, 192) if method == "antidiagonal" else (270, 16)
    options = {"causal": True, "block_size": (block, 64), "top_p": 0.6, "lookahead": lookahead}
    options |= SHARED if method == "pooled" else {}
    check(*draw(device, queries, 900, heads=(1 + lookahead, 1)), method=method, **options)


@both_methods
def test_any_layout(backend, device, method):
    q, k = draw(device, 40, 300, heads=(2, 2))
    every_other = torch.stack([q, q.new_full(q.shape, torch.nan)], -1)[..., 0]
    shifted = torch.cat([k.new_zeros(1), k.transpose(1, 2).flatten()])[1:].view(1, 2, 300, 16).transpose(1, 2)
    check(every_other, shifted, method=method, block_size=(64, 16), top_p=0.5)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 5, 5, 2), (1, 0, 5, 2), (1, 5, 0, 2), (1, 5, 5, 0)]
)
def test_empty_inputs(backend, device, batch, queries, keys, heads):
    mask = sparsetile.select_blocks(*draw(device, queries, keys, batch=batch, heads=(heads, heads)), causal=True)
    assert mask.shape == (batch, heads, bool(queries), bool(keys))


def kept(q, k, **options):
    keep = sparsetile.select_blocks(q, k, block_size=16, scale=1.0, **options).keep
    return [row.nonzero()[:, 0].tolist() for row in keep[0, 0]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"top_p": 0.01}, [1]),
        ({"top_p": 0.49}, [1]),
        ({"top_p": 0.51}, [1, 3]),
        ({"top_k": 3}, [1, 2, 3]),
        ({"top_k": 99}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.99, "top_k": 2}, [1, 3]),
        ({"top_p": 0.3, "top_k": 2}, [1]),
        ({"causal": True, "top_p": 0.1}, [0, 4]),
        ({"causal": True, "top_p": 0.6}, [0, 1, 4]),
        ({"causal": True, "top_k": 1}, [0, 4]),
        ({"causal": True, "top_k": 3}, [0, 1, 4]),
    ],
    ids=str,
)
def test_which_blocks_are_kept(backend, device, options, expected):
    assert kept(*planted(device, [0.08, 0.5, 0.12, 0.25, 0.05]), method="pooled", **options) == [expected]


def test_heads_that_share_a_choice_count_alike(backend, device):
    """Neither head prefers block 1, but together they do."""
    masses = torch.tensor([[0.6, 0.39, 0.01], [0.01, 0.41, 0.58]], device=device)
    q = torch.diag(masses.new_tensor([1, 3])).expand(1, 16, 2, 2)
    k = (masses.log() / masses.new_tensor([[1], [3]])).T.repeat_interleave(16, 0).view(1, 48, 1, 2)
    mask, scores = sparsetile.select_blocks(q, k, block_size=16, scale=1.0, top_k=1, **SHARED)
    assert mask.to_dense().tolist() == [[[[False, True, False]]]]
    torch.testing.assert_close(scores.flatten(), masses.mean(0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_top_k_as_a_tensor(backend, device, dtype):
    q, k = draw(device, 16, 100, heads=(2, 1))
    caps = torch.tensor([2, 0, torch.iinfo(dtype).max], dtype=dtype, device=device)
    for top_k, counts in ((caps[::2], [2, 7]), (caps[0], [2, 2])):
        assert check(q, k, method="pooled", block_size=16, top_k=top_k).sum(3).flatten().tolist() == counts


def test_rows_longer_than_the_registers_hold(backend, device):
    check(*draw(device, 16, 17_000), causal=True, block_size=16)


def test_equal_masses_go_to_the_lower_index(backend, device):
    q, k = planted(device, [1.0] * 1024)
    q, k = (x.expand(-1, -1, -1, 8).half().contiguous() for x in (q, k))  # Takes the wide tiles, of which fewer run.
    assert kept(q, k, top_p=0.75) == [list(range(768))]
    assert kept(q, k, top_k=600, causal=True) == [[*range(599), 1023]]


@both_methods
@pytest.mark.parametrize("score", [-3e4, 3e4])
def test_extreme_scores(backend, device, method, score):
    q, k = planted(device, [1.0] * 4)
    k += score
    k[:, 32:48] += 500
    assert kept(q, k, method=method) == [[2]]
    assert kept(q, k, method=method, top_p=1.0) == [[0, 1, 2, 3]]


@both_methods
def test_scores_whose_rounding_error_would_overflow(backend, device, method):
    q, k = (x.clamp(-3.5, 3.5) * 16384 for x in draw(device, 16, 1024, dim=64))
    check(q, k, method=method, block_size=(16, 128), top_k=1)


def test_the_antidiagonal_finds_a_line_that_means_cancel(backend, device):
    q, k = planted(device, [1.0] * 4)
    q[:, :8], k[:, 16:24], k[:, 24:32], k[:, 48:] = -1, 5, -5, 1
    assert kept(q, k, top_k=1) == [[1]]
    assert kept(q, k, top_k=1, method="pooled") == [[0]]


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, False), (129, True)])
def test_a_short_group_of_queries_meets_every_key(backend, device, queries, causal):
    """Each head has all its attention on another key of one group."""
    q, k = (torch.zeros(1, length, 16, 64, dtype=torch.float16, device=device) for length in (queries, 1536 + causal))
    q[:, -3:] = 1
    for head in range(16):
        k[0, 1408 + head, head] = 16
    keep = sparsetile.select_blocks(q, k, top_p=0.9, causal=causal).to_dense()[0, :, -1]
    assert [row.nonzero()[:, 0].tolist() for row in keep] == [[0, 11, 12] if causal else [11]] * 16


@both_methods
@pytest.mark.parametrize("offset", [-50, 50])
def test_an_offset_that_all_keys_share_does_not_favour_a_short_group(backend, device, method, offset):
    q, k = planted(device, [1.0, 1.0, 500.0, 1.0, 1.0])
    assert kept(q, k[:, :65] + offset, method=method) == [[2]]
    q, k = planted(device, [1.0, 1.0, 1.0, 1.0, 1e38])
    assert kept(q, k[:, :65] + offset, method=method) == [[4]]


def test_a_strong_key_beside_a_short_group_counts_once(backend, device):
    q, k = planted(device, [1.0] * 9)
    k[:, 127], k[:, 128] = 200, 30
    assert kept(q, k[:, :129]) == [[7]]


def test_a_short_block_counts_for_the_keys_that_it_has(backend, device):
    q, k = planted(device, [1.0, 10.0])  # The second block's one key has 10 / 26 of the attention.
    assert kept(q, k[:, :17], method="pooled", top_p=0.6) == [[0]]
    assert kept(q, k[:, :17], method="pooled", top_p=0.65) == [[0, 1]]


@both_methods
@pytest.mark.parametrize(("cached", "rule"), [(0, {"top_p": 0.6}), (37, {"top_k": 8})])
def test_without_lookahead_no_row_depends_on_a_later_token(backend, device, method, cached, rule):
    options = {"method": method, "causal": True, "block_size": (64, 16), "lookahead": False, **rule}
    q, k = draw(device, 300, 300 + cached)
    whole = sparsetile.select_blocks(q, k, **options).to_dense()[:, :, :4]
    cut = sparsetile.select_blocks(q[:, :193], k[:, : 193 + cached], **options).to_dense()
    assert torch.equal(cut, whole[..., : cut.shape[3]]) and not cut[:, :, 3].all()
    q[:, 193:] = k[:, 193 + cached :] = torch.nan
    assert torch.equal(sparsetile.select_blocks(q, k, **options).to_dense()[:, :, :4], whole)


@both_methods
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_sees_nan_keeps_all_it_sees(backend, device, method, value):
    q, k = planted(device, [1.0, 2.0, 3.0, 1.0, 1.0], queries=32)
    k[0, -1] = value
    assert kept(q, k, method=method, causal=True, top_k=3) == [[0, 2, 3], [0, 1, 2, 3, 4]]


@both_methods
def test_nan_stays_in_its_sequence(backend, device, method):
    q, k, packing = draw_packed(device, [21, 30, 9], [203, 30, 205])
    options = {"method": method, "block_size": 32, "top_k": 3}
    clean = sparsetile.select_blocks(q, k, **packing, **options).to_dense()
    q[21:51] = k[203:233] = torch.nan
    assert torch.equal(sparsetile.select_blocks(q, k, **packing, **options).to_dense()[::2], clean[::2])


@both_methods
def test_attention_takes_the_mask(device, method):
    q, k = draw(device, 300, 450, batch=2, heads=(4, 2))
    options = {"method": method, "share_heads": method == "pooled"}
    mask = sparsetile.select_blocks(q, k, causal=True, top_p=1.0, block_size=64, **options)
    sparse, dense = (sparsetile.attention(q, k, k, block_mask=each, causal=True) for each in (mask, None))
    torch.testing.assert_close(sparse, dense, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("seed", range(30))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    sizes, lengths = (16, 32, 64, 128, 192), (0, 1, 17, 128, 250, 777)
    options = {"method": pick(["antidiagonal", "pooled"]), "causal": pick([False, True]), "stride": pick([8, 16])}
    options |= {"block_size": (pick(sizes), pick(sizes)), "top_p": pick([None, 0.5, 1]), "top_k": pick([None, 1, 6])}
    options |= {"lookahead": pick([False, True])}
    shape = {"heads": pick([(2, 2), (3, 1)]), "dim": pick([8, 64, 111]), "dtype": pick([torch.float16, torch.float32])}
    options |= {"share_heads": pick([False, True]), "return_scores": pick([False, True])}
    if pick([False, False, True]):
        options["top_k"] = [pick([1, 3, 6]) for _ in range(shape["heads"][options["share_heads"]])]
    if seed % 2:
        check(*draw(device, pick(lengths), pick(lengths), batch=2, **shape), **options)
    else:
        check(*draw_packed(device, *([pick(lengths) for _ in range(3)] for _ in "qk"), spare=3, **shape), **options)
