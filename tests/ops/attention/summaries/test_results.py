"""Summaries follow the cache, and the choice from them is the defined one."""

import math

import pytest
import torch

import sparsetile
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene, same
from tests.ops.attention.summaries.oracle import (
    assert_current,
    assert_rounded,
    check_mask,
    check_step,
    select,
    summaries_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

FEW = {"top_k": 4, "share": 0, "local_tokens": 16}
CACHES = {
    "paged": {"page_size": 16},
    "contiguous": {"capacity": 600},
    "rows and starts": {"rows": [3, 0, 1], "starts": [37, 0, 0], "queries": 5},
    "fp8": {"page_size": 16, "scales": ([0.5, 0.02], None)},
}


def scene_of(device, lengths=(591, 70, 0), capacity=640, **more):
    return Scene(device, list(lengths), capacity, **{"heads": (4, 2)} | more)


@pytest.mark.parametrize("kind", CACHES)
def test_a_step_attends_to_the_defined_blocks(backend, device, kind):
    assert check_step(scene_of(device, **CACHES[kind]), **FEW).to_dense()[0].sum() == 2 * 4


@pytest.mark.parametrize(
    "options", [{"top_k": 1, "share": 0.7}, {"top_k": 1, "share": 0}, {"block_size": 128, **FEW}, {"share": 1}], ids=str
)
def test_the_budget_follows_each_sequence(backend, device, options):
    check_step(scene_of(device, (639, 320), page_size=16, heads=(2, 1)), attend=False, **options)


def test_more_blocks_than_a_program_holds_at_once(backend, device):
    """Every page but one is page 0, so most estimates are equal, and the lower blocks go first."""
    cache = torch.zeros(2, 16, 1, 16, dtype=torch.float16, device=device)
    q, table = torch.ones_like(cache[:1, :1]), torch.zeros(1, 4 * 2100, dtype=torch.int32, device=device)
    cache[1, 5], table[0, 4 * 2070 + 3] = 1, 1
    lengths, summaries = table.new_tensor([64 * 2100]), sparsetile.summarize_keys(cache)
    mask = sparsetile.select_decoding_blocks(q, cache, summaries, lengths, share=0.1, block_table=table)
    assert mask.keep.flatten().tolist() == [*range(207), 2070, 2098, 2099]


def test_a_quiet_head_gets_its_block_beside_a_loud_one(backend, device):
    cache, q = (torch.zeros(1, *shape, 16, dtype=torch.float16, device=device) for shape in ((640, 1), (1, 2)))
    q[0, 0, 0, 0], q[0, 0, 1, 1] = 1, -1
    cache[..., 0], cache[0, 200, 0, 0], cache[0, 400, 0, 1] = 100, 101, -1
    summaries, lengths = sparsetile.summarize_keys(cache), torch.tensor([640], device=device)
    mask = sparsetile.select_decoding_blocks(q, cache.fill_(math.nan), summaries, lengths, **FEW)
    assert mask.keep.flatten().tolist() == [0, 3, 6, 9]


def test_one_key_that_stands_out_beats_keys_that_differ_in_every_channel(backend, device):
    """No key of block 2 scores above 8, and its channels' maxima would promise 128. Key 400 scores 48."""
    cache, q = torch.zeros(1, 640, 1, 128, device=device).half(), torch.ones(1, 1, 1, 128, device=device).half()
    cache[0, 128:192, 0], cache[0, 400] = torch.eye(16).repeat(4, 8), 0.375
    summaries, lengths = sparsetile.summarize_keys(cache), torch.tensor([640], device=device)
    mask = sparsetile.select_decoding_blocks(q, cache, summaries, lengths, top_k=3, share=0, local_tokens=16)
    assert mask.keep.flatten().tolist() == [0, 6, 9]


@pytest.mark.parametrize(("dim", "size"), [(8, 1e-25), (40, 1e25), (128, 0)])
def test_keys_of_any_size_have_a_summary(backend, device, dim, size):
    cache = torch.randn(1, 32, 1, dim, device=device).mul(size)
    assert_current(sparsetile.summarize_keys(cache), cache)


@pytest.mark.parametrize("size", [16, 40])
def test_a_reused_page_inherits_nothing(backend, device, size):
    caches = torch.randn(2, 4, size, 2, 16, device=device).mul(100).half()
    summaries = sparsetile.summarize_keys(caches[0])
    for slots in ([2 * size + 3, -1, 0], [*range(size - 5, 2 * size + 1)], [4 * size - 1, 7, 4 * size - 2]):
        slots, new = torch.tensor(slots, device=device), torch.randn(len(slots), 2, 16, device=device).half()
        sparsetile.write_cache(*caches, new, new, slots)
        sparsetile.update_summaries(summaries, caches[0], slots)
        assert_current(summaries, caches[0])


def test_an_update_leaves_the_other_spans(backend, device):
    cache = torch.randn(2, 80, 1, 16, device=device).half()
    by_slots, by_lengths = cache.new_zeros(2, 2, 5, 1, 32)
    sparsetile.update_summaries(by_slots, cache, torch.arange(31, 49, device=device))
    sparsetile.update_summaries(by_lengths, cache, cache_seqlens=torch.tensor([49, 0], device=device), new_tokens=18)
    expected = summaries_of(cache)
    expected[0, 0] = expected[0, 4] = expected[1] = 0
    assert same(by_slots, by_lengths)
    assert_rounded(by_slots, expected, cache.dtype)


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_a_key_that_is_not_finite_marks_its_head(backend, device, value):
    scene = scene_of(device, (591, 400), page_size=16, new=0)
    scene.caches[0][(*scene.slots(1, 100, 101), 1, 3)] = value
    mask = select(scene, sparsetile.summarize_keys(scene.caches[0]), **FEW)
    assert (mask.keep < 0).all(3).flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("name", "value"), [("cache_seqlens", 641), ("cache_seqlens", -1), ("block_table", -1), ("block_table", 2**30)]
)
def test_a_bad_value_marks_only_its_sequence(backend, device, unchecked, name, value):
    scene = scene_of(device, (591, 400), page_size=16, new=0)
    summaries = sparsetile.summarize_keys(scene.caches[0])
    check_mask(clean := select(scene, summaries, **FEW), scene, **FEW)
    (scene.cache_seqlens if name == "cache_seqlens" else scene.keywords[name][:, 9])[0] = value
    with noting(f"select_decoding_blocks was given (a )?{name}"):
        mask = select(scene, summaries, **FEW)
    assert (mask.keep[0] == -1).all() and torch.equal(mask.keep[1], clean.keep[1])


@pytest.mark.parametrize("name", ["slots", "cache_seqlens", "block_table"])
def test_an_update_skips_a_bad_value(backend, device, unchecked, name):
    cache = torch.randn(3, 16, 1, 16, device=device).half()
    summaries, given = cache.new_zeros(3, 1, 1, 32), {"cache_seqlens": [16, 16], "block_table": [[0], [1]]}
    given = {"slots": [48, 31, -2]} if name == "slots" else given | {name: [17, 16] if "seq" in name else [[3], [1]]}
    with noting(f"update_summaries was given (a )?{name}"):
        sparsetile.update_summaries(summaries, cache, **{k: torch.tensor(v, device=device) for k, v in given.items()})
    assert_current(summaries[1:2], cache[1:2])
    assert not summaries[::2].any()


@pytest.mark.parametrize("shape", [(0, 16, 1), (2, 0, 1), (2, 16, 0)], ids=["no rows", "no slots", "no heads"])
def test_an_empty_cache_keeps_nothing(backend, device, shape):
    cache = torch.ones(*shape, 16, dtype=torch.float16, device=device)
    q, lengths = cache.new_ones(shape[0], 1, shape[2], 16), torch.zeros(shape[0], dtype=torch.int32, device=device)
    mask = sparsetile.select_decoding_blocks(q, cache, sparsetile.summarize_keys(cache), lengths)
    assert mask.shape == (shape[0], shape[2], 1, math.ceil(shape[1] / 64)) and not mask.to_dense().any()
