"""A chunk in 8 bits gives the bits of packed attention in 8 bits over the same keys, which has its own tests."""

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.faults import noting
from tests.ops.attention.cache.caches import Scene, same

pytestmark = pytest.mark.usefixtures("backend")

INT8 = {"precision": "int8", "causal": True}


def chunks(device, queries, **keywords):
    return Scene(device, [150, 20], 256, queries, heads=(2, 1), dims=(64, 64), **keywords)


@pytest.mark.parametrize(
    ("queries", "keywords"),
    [([40, 3], {"page_size": 16}), (20, {"rows": [2, 0], "starts": [7, 0], "scales": (0.25, [0.5])})],
    ids=["paged", "contiguous fp8"],
)
def test_it_equals_packed_attention(device, queries, keywords):
    scene = chunks(device, queries, **keywords)
    mask = BlockMask.from_dense(torch.tensor([[1, 0, 1, 1]], device=device).bool(), 64)
    caches, (k, v, *packing) = scene.appended_caches(), scene.packed_keys()
    with sparsetile.trace() as calls:
        out, lse = scene.run(block_mask=mask, **INT8)
    assert [call.precision for call in calls] == ["int8"] and all(map(same, scene.caches, caches))
    q = scene.q.flatten(0, -3)
    expected = sparsetile.attention_varlen(q, k.to(q), v.to(q), *packing, block_mask=mask, return_lse=True, **INT8)
    found = out.flatten(0, -3), lse.movedim(-2, 0).flatten(1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_step_stays_in_16_bits_and_says_so(device):
    scene = chunks(device, 2, page_size=16)
    with sparsetile.trace() as calls:
        out = scene.run(**INT8)[0]
    assert calls[0].precision == "fp16" and "int8 is slower" in calls[0].reason
    assert torch.equal(out, scene.run(causal=True)[0])


def test_pages_behind_a_window_may_be_gone(device):
    scene, options = chunks(device, 20, page_size=16), {"window": (30, 0), "sink_tokens": 2, **INT8}
    expected = scene.run(**options)
    assert (expected[0] - scene.run(**options | {"precision": None})[0]).norm() < 0.08 * expected[0].norm()
    scene.keywords["block_table"][0, 1:7] = torch.tensor([0, -1] * 3)
    torch.testing.assert_close(scene.run(out=torch.empty_like(scene.q), **options), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("argument", ["block_table", "cache_seqlens"])
def test_a_bad_value_spoils_its_sequence_alone(device, argument):
    scene = chunks(device, [20, 18], page_size=16)
    out, lse = scene.run(**INT8)
    out[:20], lse[:, :20] = torch.nan, torch.nan
    (scene.keywords["block_table"][:, 3] if argument == "block_table" else scene.cache_seqlens)[0] = 1000
    with noting(argument):
        found = scene.run(**INT8)
    torch.testing.assert_close(found, (out, lse), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("argument", ["k_scale", "v_scale"])
def test_a_bad_scale_spoils_its_heads_even_in_rows_without_keys(device, argument):
    scene = Scene(device, [9], 32, 18, new=0, heads=(4, 2), dims=(64, 64), scales=([0.5, 0.25], [1.0, 0.5]))
    out, lse = scene.run(**INT8)
    out[:, :, 2:], lse[:, 2:], scene.keywords[argument][1] = torch.nan, torch.nan, 0
    with noting(argument):
        found = scene.run(**INT8)
    torch.testing.assert_close(found, (out, lse), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("unchecked")
def test_the_page_of_a_start_behind_the_window_may_be_gone(device):
    scene, options = chunks(device, 20, page_size=16, starts=[7, 0]), {"window": (30, 0), **INT8}
    expected = scene.run(**options)
    scene.keywords["block_table"][0, 0] = -1
    torch.testing.assert_close(scene.run(**options), expected, rtol=0, atol=0)
