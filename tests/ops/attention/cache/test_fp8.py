"""Caches in fp8: the result is that of 16-bit attention over the stored values times their scales."""

import math

import pytest
import torch

import sparsetile
from sparsetile import BlockMask, attention_with_cache
from tests.faults import noting
from tests.ops.attention.cache.caches import FP8, Scene, same

HEADS = {"heads": (4, 2)}
BY_HEAD = HEADS | {"scales": ([0.02, 3.0], [0.7, 0.004])}  # The last makes some values saturate.


@pytest.mark.parametrize("scales", [(None, None), (0.03, 1.7), BY_HEAD["scales"], ([0.5], [0.1])])
def test_decoding(backend, device, scales):
    Scene(device, [0, 37, 600], 640, page_size=16, scales=scales, **HEADS).check()


def test_a_mixed_batch_with_every_option(backend, device):
    dims = (32, 48) if backend == "hopper" else (24, 40)
    scene = Scene(device, [100, 5, 0, 70], 192, [1, 70, 3, 0], starts=[3, 0, 0, 0], dims=dims, **BY_HEAD)
    floats = torch.rand(4, device=device)
    mask = BlockMask.from_dense(torch.tensor([[1, 0, 1], [1, 1, 0]], device=device).bool(), 64)
    scene.check(causal=True, softcap=2.0, sink_logits=floats, alibi_slopes=floats / 8, window=(90, 0), block_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_queries(device, dtype):
    Scene(device, [0, 37], 64, page_size=16, dtype=dtype, **BY_HEAD).check()


def test_a_scale_without_dimensions(backend, device):
    scene = Scene(device, [0, 37], 64, page_size=16, scales=([0.5], [0.1]), **HEADS)
    expected = scene.check()[0]
    assert torch.equal(scene.run(k_scale=scene.keywords["k_scale"][0])[0], expected)


def test_every_byte_is_read_exactly(backend, device):
    """Each sequence has one key, so its result is that key's value."""
    values = torch.arange(256, device=device).byte().view(FP8).view(16, 1, 1, 16)
    q, keys = torch.zeros(values.shape, dtype=torch.float16, device=device), torch.zeros_like(values)
    assert same(attention_with_cache(q, keys, values, torch.ones(16, dtype=torch.int32, device=device)), values)


def test_real_keys_may_lie_beyond_the_range_of_the_queries(backend, device):
    scene = Scene(device, [0, 37], 64, page_size=16, scales=(2.0**-7, 1.0), new=0, **HEADS)
    expected = scene.check()
    torch.testing.assert_close(scene.run(k_scale=2.0**13, scale=2.0**-22), expected)


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.usefixtures("unchecked")
def test_a_bad_scale_spoils_its_own_heads(backend, device, name, value):
    scene = Scene(device, [0, 37, 600], 640, page_size=16, **BY_HEAD)
    out, lse = scene.check()
    out[:, :, 2:], lse[:, 2:], scene.keywords[name][1] = math.nan, math.nan, value
    with noting(f"attention_with_cache was given a {name} that is not finite and positive"):
        results = scene.run()
    torch.testing.assert_close(results, (out, lse), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k_scale": 0}, ValueError, "k_scale must be positive"),
        ({"k_scale": 1e-60}, ValueError, "k_scale must be positive in float32"),
        ({"v_scale": math.inf}, ValueError, "v_scale must be finite"),
        ({"v_scale": [1.0, 1.0]}, TypeError, "v_scale must be a number"),
        ({"k_scale": torch.ones(4)}, ValueError, r"k_scale must be a number, or have shape \(\) or \(2,\)"),
        ({"k_scale": torch.ones(2).half()}, TypeError, "k_scale must have dtype torch.float32"),
        ({"v_scale": torch.tensor([1.0, -1.0])}, ValueError, "v_scale must be finite and positive"),
        ({"k": torch.zeros(1, 1, 2, 16).to(FP8)}, TypeError, "k must have dtype torch.float16"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        Scene("cpu", [3], 16, **BY_HEAD).run(**changes)


def test_scales_and_dtypes_must_agree():
    scene = Scene("cpu", [3], 16)
    with pytest.raises(ValueError, match=r"v_scale is for a cache of torch\.float8_e4m3fn"):
        scene.run(v_scale=2.0)
    scene.caches[0] = scene.caches[0].to(FP8)
    with pytest.raises(TypeError, match=r"v_cache must have dtype torch\.float8_e4m3fn"):
        scene.run()


def test_autocast_casts_the_other_tensors_to_its_own_type(device):
    scene = Scene(device, [0, 37], 64, page_size=16, **BY_HEAD)
    expected = scene.check()[0]
    scene.q = scene.q.float()
    with torch.autocast(device.type, torch.float16):
        out = scene.run(k=scene.keywords["k"].float())[0]
    assert out.dtype == torch.float16 and torch.equal(out, expected)


def test_it_compiles_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(attention_with_cache, fullgraph=True, dynamic=True, backend="aot_eager")
    for scales in ((0.03, 1.7), (0.5, 0.25), BY_HEAD["scales"]):
        Scene(device, [0, 37], 64, page_size=16, scales=scales, **HEADS).check(compiled)


def test_a_growing_cache_keeps_its_own_strides(launches):
    """Rows of 16 values that are 24 apart cannot be read 16 bytes at a time, unlike contiguous ones."""
    q, lengths = torch.zeros(1, 1, 1, 16).half(), torch.tensor([300])
    cache = torch.zeros(1, 300, 1, 24).to(FP8)[..., :16]
    with sparsetile.use_backend("portable"):
        attention_with_cache(q, cache, cache, lengths)
    assert launches[0].arguments["config"].align == 8
