"""Sparse decoding's arguments, its launches, and its calls under a compiler and in a CUDA graph."""

import pytest
import torch

import sparsetile
from tests.offline_triton import GPUS, assert_fit, compile_in_subprocess
from tests.ops.attention.cache.caches import FP8, Scene, same
from tests.ops.attention.summaries.oracle import assert_current, check_mask, select

FEW = {"top_k": 4, "share": 0, "local_tokens": 16}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"share": 1.5}, "share must be from 0 to 1"),
        ({"block_size": 32}, "block_size must be 64 or 128"),
        ({"local_tokens": 15}, "local_tokens must be at least 16"),
        ({"q": torch.ones(1, 17, 2, 8)}, "q must have from 1 to 16 tokens"),
        ({"q": torch.ones(1, 1, 2, 4)}, "k_cache must have q's head dim"),
        ({"summaries": torch.ones(1, 3, 1, 24)}, r"summaries must have shape \(1, 4, 1, 24\)"),
        ({"summaries": torch.ones(1, 4, 1, 24).half()}, "summaries must have dtype"),
        ({"cache_seqlens": None}, "cache_seqlens must be a tensor"),
        ({"cache_seqlens": torch.tensor([65])}, r"cache_seqlens\[0\] must be"),
        ({"block_table": torch.tensor([[1]])}, r"block_table\[0, 0\] must be"),
    ],
)
def test_the_choice_names_a_wrong_argument(change, message):
    given = {"q": torch.ones(1, 1, 2, 8), "k_cache": torch.ones(1, 64, 1, 8), "summaries": torch.ones(1, 4, 1, 24)}
    with pytest.raises((TypeError, ValueError), match=message):
        sparsetile.select_decoding_blocks(**given | {"cache_seqlens": torch.tensor([9])} | change)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either slots or cache_seqlens"),
        ({"slots": [0], "cache_seqlens": [1]}, "either slots or cache_seqlens"),
        ({"slots": [64]}, r"slots\[0\] must be -1 or one of the cache's 64 slots"),
        ({"slots": [[0]]}, "slots must have shape"),
        ({"slots": [0], "block_table": [[0]]}, "go with cache_seqlens"),
        ({"cache_seqlens": [1], "block_table": [[1]]}, r"block_table\[0, 0\] must be"),
    ],
)
def test_the_update_names_a_wrong_argument(given, message):
    tensors = {name: torch.tensor(values) for name, values in given.items()}
    with pytest.raises(ValueError, match=message):
        sparsetile.update_summaries(torch.ones(1, 4, 1, 24), torch.ones(1, 64, 1, 8), **tensors)


def step(scene, summaries):
    mask = sparsetile.select_decoding_blocks(
        scene.q, scene.caches[0], summaries, scene.cache_seqlens + 1, block_table=scene.keywords["block_table"], **FEW
    )
    out = scene.run(block_mask=mask)[0]
    lengths, table = scene.cache_seqlens + 1, scene.keywords["block_table"]
    sparsetile.update_summaries(summaries, scene.caches[0], cache_seqlens=lengths, block_table=table)
    return mask, out


def test_a_step_compiles_once_for_any_capacity(device):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for capacity, stance in ((640, "default"), (832, "fail_on_recompile")):
        scene = Scene(device, [591, 70], capacity, page_size=16, heads=(4, 2))
        summaries = sparsetile.summarize_keys(scene.caches[0])
        with torch.compiler.set_stance(stance):
            mask, out = compiled(scene, summaries)
        check_mask(mask, scene, **FEW)
        assert_current(summaries, scene.caches[0])
        assert same(out, scene.run(block_mask=mask)[0])


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(device):
    scene = Scene(device, [591, 70], 640, page_size=16, heads=(4, 2))
    summaries, graph = sparsetile.summarize_keys(scene.caches[0]), torch.cuda.CUDAGraph()
    step(scene, summaries)
    with torch.cuda.graph(graph):
        mask, out = step(scene, summaries)
    scene.lengths = [399, 65]
    scene.cache_seqlens.copy_(torch.tensor(scene.lengths))
    scene.q.normal_()
    graph.replay()
    check_mask(mask, scene, **FEW)
    assert_current(summaries, scene.caches[0])
    assert same(out, scene.check(block_mask=mask)[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")
def test_the_choice_is_two_launches_that_never_get_the_keys(launches):
    scene = Scene(torch.device("cpu"), [591, 70], 640, page_size=16)
    select(scene, sparsetile.summarize_keys(scene.caches[0]))
    names = [launch.kernel.name for launch in launches]
    assert names == ["sparsetile_summarize_keys", "sparsetile_estimate_blocks", "sparsetile_rank_blocks"]
    given = torch.utils._pytree.tree_leaves([launch.arguments for launch in launches[1:]])
    assert all(x.data_ptr() != scene.caches[0].data_ptr() for x in given if torch.is_tensor(x))


def launch_kernels(kind, sizes):
    dtype, dim = {"bf16": (torch.bfloat16, 128), "fp8": (FP8, 128), "wide": (torch.float32, 256)}[kind]
    for batch, pages, block_size in sizes:
        q = torch.empty(batch, 1, 32, dim, dtype=torch.bfloat16 if dtype == FP8 else dtype)
        cache, lengths = torch.empty(batch, 16, 8, dim, dtype=dtype), torch.zeros(batch, dtype=torch.int32)
        table = lengths.new_zeros(batch, pages)
        places = {"cache_starts": lengths} if kind == "wide" else {"block_table": table}
        with sparsetile.use_backend("portable"):
            summaries = sparsetile.summarize_keys(cache)
            sparsetile.update_summaries(summaries, cache, lengths)
            sparsetile.update_summaries(summaries, cache, cache_seqlens=lengths, new_tokens=batch, block_table=table)
            sparsetile.select_decoding_blocks(q, cache, summaries, lengths, block_size=block_size, **places)


@pytest.mark.skipif(torch.cuda.is_available(), reason="covered by the run without a GPU")
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("kind", ["bf16", "fp8", pytest.param("wide", marks=pytest.mark.exhaustive)])
def test_the_kernels_fit_and_new_sizes_compile_nothing(capability, kind):
    kernels = compile_in_subprocess(launch_kernels, capability, kind, [(1, 1, 64), (8, 8192, 64), (3, 77, 128)])
    assert_fit(kernels, capability)
    assert len({kernel["hash"] for kernel in kernels}) == 5
