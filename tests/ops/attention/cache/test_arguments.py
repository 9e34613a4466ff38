"""Bad input raises an error that names the cause, and leaves the caches as they were."""

import pytest
import torch

import sparsetile
from sparsetile import BlockMask, attention_with_cache
from tests.ops.attention.cache.caches import Scene, same


def ints(*values):
    return torch.tensor(values)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def paged(table):
    return {"k_cache": half(4, 16, 1, 16), "v_cache": half(4, 16, 1, 16), "block_table": table}


BAD_SHAPES = [
    ({"q": half(2, 4, 16)}, ValueError, r"q must be \(batch, tokens"),
    ({"k_cache": torch.zeros(2, 32, 1, 16)}, TypeError, "k_cache must have dtype torch.float16"),
    ({"k_cache": half(2, 32, 1, 8)}, ValueError, "k_cache must have q's head dim 16"),
    ({"v_cache": half(2, 31, 1, 16)}, ValueError, "v_cache must start with"),
    ({"k_cache": half(3, 32, 1, 16), "v_cache": half(3, 32, 1, 16)}, ValueError, "must have 2 rows"),
    ({"k_cache": half(1, 32, 1, 16).expand(2, -1, -1, -1)}, ValueError, "k_cache is expanded"),
    ({"cache_seqlens": 3}, TypeError, "cache_seqlens must be a tensor"),
    ({"cache_seqlens": ints(1)}, ValueError, r"cache_seqlens must have shape \(2,\)"),
    ({"v": None}, ValueError, "k and v must be given together"),
    ({"k": half(2, 1, 16)}, ValueError, r"k must have shape \(2, new tokens, 1, 16\)"),
    ({"v": half(2, 2, 1, 16)}, ValueError, "v must have k's tokens"),
    ({"max_seqlen_q": 1}, ValueError, "cu_seqlens_q and max_seqlen_q"),
    (paged(ints([0, 1])), ValueError, r"block_table must have shape \(2, "),
    (paged(ints([0], [1])) | {"cache_rows": ints(0, 1)}, ValueError, "cache_rows is for a contiguous cache"),
    (
        paged(ints([0], [1])) | {"k_cache": half(4, 24, 1, 16), "v_cache": half(4, 24, 1, 16)},
        ValueError,
        "multiple of 16",
    ),
    ({"block_mask": BlockMask.from_dense(torch.ones(1, 1).bool(), 16)}, ValueError, r"shape \(2, 4, 1, 2\)"),
]
BAD_VALUES = [
    ({"cache_seqlens": ints(3, 32)}, ValueError, r"cache_seqlens\[1\].*capacity of 32, got 32"),
    ({"cache_seqlens": ints(-2, 3)}, ValueError, r"cache_seqlens\[0\] must be at least 0"),
    ({"cache_starts": ints(4, 0)}, ValueError, r"cache_starts\[0\] must be from 0 to"),
    ({"cache_rows": ints(0, 2)}, ValueError, r"cache_rows\[1\] must be one of the cache's 2 rows"),
    ({"cache_rows": ints(1, 1), "cache_seqlens": ints(3, 3)}, ValueError, "cache_rows must not send two new tokens"),
    (paged(ints([0, 1], [0, 2])) | {"cache_seqlens": ints(5, 5)}, ValueError, "shares slot 5 of page 0"),
    (paged(ints([0, -1], [1, 4])), ValueError, r"block_table\[1, 1\] must be one of the cache's 4 pages"),
    ({"sink_tokens": ints(0, -1, 0, 0)}, ValueError, "sink_tokens must be at least 0"),
]


def assert_refused(device, changes, error, message):
    scene = Scene(device, [3, 20], 32)
    call = {"q": scene.q, "k_cache": scene.caches[0], "v_cache": scene.caches[1], "cache_seqlens": scene.cache_seqlens}
    call |= scene.keywords | changes
    before = [call[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(error, match=message):
        attention_with_cache(**call)
    assert all(map(same, (call["k_cache"], call["v_cache"]), before))


@pytest.mark.parametrize(("changes", "error", "message"), BAD_SHAPES + BAD_VALUES)
def test_bad_input_on_the_cpu(changes, error, message):
    assert_refused("cpu", changes, error, message)


@pytest.mark.gpu
@pytest.mark.parametrize(("changes", "error", "message"), BAD_VALUES)
def test_bad_values_on_a_gpu_with_checks_on(device, monkeypatch, changes, error, message):
    monkeypatch.setenv("SPARSETILE_CHECK", "1")
    assert_refused(device, {name: value.to(device) for name, value in changes.items()}, error, message)


def test_sequences_may_read_one_row():
    scene = Scene("cpu", [9], 16, new=0)
    out = attention_with_cache(scene.q.expand(2, -1, -1, -1), *scene.caches, ints(9, 9), cache_rows=ints(0, 0))
    assert torch.equal(out, scene.check()[0].expand_as(out))


def test_float64_runs_on_torch_and_is_refused_by_portable():
    scene = Scene("cpu", [3, 20], 32, dtype=torch.float64)
    with sparsetile.use_backend("portable"), pytest.raises(ValueError, match="does not support float64"):
        scene.run()
    assert scene.check()[1].dtype == torch.float64
