"""Selecting from a KV cache gives what selecting from each sequence's own keys does."""

import pytest
import torch

import sparsetile
from tests.faults import noting
from tests.offline_triton import GPUS, assert_fit, compile_in_subprocess
from tests.ops.attention.cache.caches import FP8, Scene
from tests.ops.attention.masks import short_lists
from tests.ops.attention.selection.scenes import assert_spoiled, both_methods, check_cache, select_from_cache

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

OPTIONS = {"causal": True, "block_size": 64, "top_p": 0.6}
CACHES = {
    "contiguous": {"queries": 70},
    "paged and packed": {"queries": [70, 1, 0], "page_size": 16},
    "fp8": {"queries": [70, 1, 0], "page_size": 16, "scales": ([0.5, 0.02], None)},
}


def scene_of(device, **more):
    return Scene(device, [403, 250, 0], 512, new=0, heads=(2, 2), **more)


@both_methods
@pytest.mark.parametrize("kind", CACHES)
def test_a_chunk_attends_to_the_defined_blocks(backend, device, method, kind):
    scene = scene_of(device, **CACHES[kind])
    mask = check_cache(scene, method=method, **OPTIONS)
    assert 0 < mask.to_dense()[0].sum() < 2 * 14
    scene.check(block_mask=mask, causal=True)


def test_lists_and_a_share_for_each_head(backend, device):
    with short_lists():
        scene = scene_of(device, **CACHES["paged and packed"])
        assert check_cache(scene, block_size=64, top_k=2, top_p=[0.2, 0.9]).parts.listed


@pytest.mark.parametrize("queries", [70, [70, 5, 0]], ids=["padded", "packed"])
@pytest.mark.parametrize(("name", "value"), [("cache_seqlens", 513), ("block_table", -1), ("block_table", 2**30)])
def test_a_bad_value_marks_only_its_sequence(backend, device, unchecked, queries, name, value):
    scene = scene_of(device, queries=queries, page_size=16)
    clean = select_from_cache(scene, method="pooled", **OPTIONS).to_dense()
    (scene.cache_seqlens if name == "cache_seqlens" else scene.keywords[name][:, 9])[1] = value
    with noting(f"select_blocks was given (a )?{name}"):
        mask = select_from_cache(scene, method="pooled", **OPTIONS)
    assert_spoiled(mask, clean, slice(1, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"max_seqlen_q": 70}, "cu_seqlens_q and max_seqlen_q together"),
        ({"k_scale": 2.0}, "k_scale is for a cache of"),
        ({"cache_seqlens": torch.tensor([513, 0, 0])}, r"cache_seqlens\[0\] must be"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        select_from_cache(scene_of("cpu", queries=70, page_size=16), **change)


def test_it_compiles_into_one_graph(device):
    scene = scene_of(device, **CACHES["fp8"])
    compiled = torch.compile(sparsetile.select_blocks, fullgraph=True, backend="aot_eager")
    masks = [select_from_cache(scene, select=select, **OPTIONS) for select in (compiled, sparsetile.select_blocks)]
    assert torch.equal(masks[0].to_dense(), masks[1].to_dense())


def launch_kernels(method, fp8):
    q, lengths = torch.empty(2, 300, 32, 128, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    cache, table = q.new_empty(4, 16, 8, 128, dtype=FP8 if fp8 else q.dtype), lengths.new_zeros(2, 64)
    options = {"cache_seqlens": lengths, "block_table": table, "k_scale": torch.ones(8) if fp8 else None}
    with sparsetile.use_backend("portable"):
        sparsetile.select_blocks(q, cache, method=method, causal=True, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize(
    ("method", "fp8"),
    [
        ("antidiagonal", True),
        pytest.param("antidiagonal", False, marks=pytest.mark.exhaustive),
        pytest.param("pooled", True, marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_fit(capability, method, fp8):
    assert_fit(compile_in_subprocess(launch_kernels, capability, method, fp8), capability)
