"""A bad length, start, row or page gives NaN in the rows that it affects, and an error from the next call."""

import pytest
import torch

from sparsetile import BlockMask, attention_with_cache
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene, same

pytestmark = pytest.mark.usefixtures("backend", "unchecked")


def check_spoiled(scene, spoil, message, spoiled, **options):
    """`spoil()` damages the scene. `spoiled` indexes the rows of the output that must then be NaN.

    The call may write nothing that the undamaged one does not, neither in the caches nor around them.
    """
    buffers = [torch.nn.functional.pad(cache, (0, 0, 0, 0, 8, 8, 1, 1), value=7.0) for cache in scene.caches]
    scene.caches = [buffer[1:-1, 8:-8] for buffer in buffers]
    before = [buffer.clone() for buffer in buffers]
    out, lse = scene.check(**options)
    after = [buffer.clone() for buffer in buffers]
    for buffer, old in zip(buffers, before, strict=True):
        buffer.copy_(old)
    out[spoiled], lse.mT[spoiled] = torch.nan, torch.nan
    spoil()
    with noting(message):
        results = scene.run(**options)
    torch.testing.assert_close(results, (out, lse), rtol=0, atol=0, equal_nan=True)
    for now, old, new in (
        [x.nan_to_num(12345.0) for x in states] for states in zip(buffers, before, after, strict=True)
    ):
        assert ((now == old) | (now == new)).all()


def setting(tensor, index, value):
    return lambda: tensor.__setitem__(index, value)


@pytest.mark.parametrize("page", [-1, 5, 2**31 - 1])
@pytest.mark.parametrize("new", [0, 1])
def test_a_missing_page(device, page, new):
    scene = Scene(device, [32 - new] * 2, 32, new=new, page_size=16)
    check_spoiled(scene, setting(scene.keywords["block_table"], (0, 1), page), "block_table", 0)


def test_a_missing_page_in_one_of_many_splits(device):
    scene = Scene(device, [1000, 40], 1024, new=0, page_size=16)
    check_spoiled(scene, setting(scene.keywords["block_table"], (0, 41), -1), "block_table", 0)


def test_queries_before_a_missing_page_are_right(device):
    scene = Scene(device, [48, 48], 48, queries=40, new=0, page_size=16)
    spoil = setting(scene.keywords["block_table"], (1, 2), -1)
    check_spoiled(scene, spoil, "block_table", (1, slice(24, None)), causal=True)


def test_pages_that_no_query_sees_may_be_missing(device):
    scene = Scene(device, [200], 256, page_size=16)
    mask = BlockMask.from_dense(torch.tensor([[1, 1, 0, 1]], device=device).bool(), 64)
    options = {"window": (100, 0), "sink_tokens": 4, "block_mask": mask}
    expected = scene.check(**options)
    for freed in (slice(1, 6), slice(8, 12)):
        scene.keywords["block_table"][0, freed] = -1
    assert all(map(torch.equal, scene.run(**options), expected))


@pytest.mark.parametrize("row", [-1, 2])
def test_a_missing_row(device, row):
    scene = Scene(device, [20, 20], 32, rows=[0, 1])
    check_spoiled(scene, setting(scene.keywords["cache_rows"], 1, row), "cache_rows", 1)


@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize("length", [31, 32, -1, -3, 2**32 + 4])
def test_a_length_without_room(device, page_size, length):
    scene = Scene(device, [30, 4], 32, new=2, page_size=page_size)
    scene.cache_seqlens = scene.cache_seqlens.long()
    check_spoiled(scene, setting(scene.cache_seqlens, 0, length), "cache_seqlens", 0)


@pytest.mark.parametrize("start", [-1, 21])
def test_a_start_outside_the_sequence(device, start):
    scene = Scene(device, [20, 20], 32, starts=[3, 0])
    check_spoiled(scene, setting(scene.keywords["cache_starts"], 0, start), "cache_starts", 0)


@pytest.mark.parametrize(("lengths", "entry"), [([5, 5, 5], 0), ([5, 20, 5], 1), ([15, 31, 5], 1)])
def test_two_new_tokens_for_one_slot(device, lengths, entry):
    scene = Scene(device, lengths, 48, new=2, page_size=16)
    table = scene.keywords["block_table"]
    check_spoiled(scene, setting(table, (1, entry), table[0, 0]), "two new tokens to one slot", slice(0, 2))


def test_two_new_tokens_for_one_slot_of_a_row(device):
    scene = Scene(device, [5, 6, 5], 16, new=2, rows=[0, 1, 2])
    check_spoiled(scene, setting(scene.keywords["cache_rows"], 1, 0), "cache_rows that send", slice(0, 2))


@pytest.mark.parametrize("address", ["cache_rows", "block_table"])
def test_drafts_may_append_one_after_another_to_one_sequence(device, address):
    scene = Scene(
        device, [14], 32, queries=3, page_size=16 * (address == "block_table"), rows=[0] * (address == "cache_rows")
    )
    caches = [cache.clone() for cache in scene.caches]
    expected = scene.check(causal=True)[0]
    q, k, v = (x.transpose(0, 1) for x in (scene.q, scene.keywords["k"], scene.keywords["v"]))
    shared = {address: scene.keywords[address].repeat_interleave(3, 0)}
    out = attention_with_cache(q, *caches, torch.arange(14, 17, device=device), k=k, v=v, **shared)
    torch.testing.assert_close(out.transpose(0, 1), expected, rtol=0, atol=2e-3)
    assert all(map(same, caches, scene.caches))


@pytest.mark.parametrize("capacity", [32, 1024], ids=["one split", "several"])
def test_bad_offsets_of_packed_queries(device, capacity):
    scene = Scene(device, [9, 9, 9, 9], capacity, queries=[2, 3, 1, 2])
    check_spoiled(scene, setting(scene.keywords["cu_seqlens_q"], 3, 4), "cu_seqlens_q", slice(2, 8))


@pytest.mark.parametrize(("name", "given"), [("block_table", {"page_size": 16}), ("cache_starts", {"starts": [0, 0]})])
def test_a_sequence_without_queries_is_padding(device, name, given):
    scene = Scene(device, [9, 9], 32, queries=[2, 0], **given)
    expected = scene.check()
    scene.cache_seqlens[1], scene.keywords[name][1] = -5, -1
    assert all(map(torch.equal, scene.run(), expected))


def test_a_sequence_that_ends_with_no_keys_is_padding(device):
    scene = Scene(device, [9, 9], 32, page_size=16)
    expected = scene.check()[0]
    scene.cache_seqlens[1], scene.keywords["block_table"][1], expected[1] = -1, -1, 0
    before = [cache.clone() for cache in scene.caches]
    assert torch.equal(scene.run()[0], expected) and all(map(same, scene.caches, before))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable", "hopper", "tiles"], indirect=True)
def test_a_replayed_graph_notes_its_fault(backend, device):
    scene, graph = Scene(device, [30, 3], 32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scene.run()[0]
    scene.cache_seqlens[0] = 32
    with noting("cache_seqlens"):
        graph.replay()
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("queries", [1, 12])
def test_a_page_that_a_window_has_left_behind_may_hold_nan(device, queries):
    scene = Scene(device, [150], 256, queries, page_size=16)
    options = {"causal": True, "window": (22, 0), "sink_tokens": 4}
    expected = scene.check(**options)
    scene.keywords["block_table"][0, 1:8] = 0  # No sequence has this page.
    assert all(map(torch.equal, scene.run(**options), expected))
