import itertools

import pytest
import torch
import torch.nn.functional as F

import sparsetile
from sparsetile.compat import sageattention
from sparsetile.compat.sageattention import sageattn, sageattn_varlen

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DENSE = [getattr(sageattention, name) for name in sageattention.__all__ if "varlen" not in name]


def inputs(queries=40, keys=40, kv_heads=4, device="cpu"):
    torch.manual_seed(0)
    sizes = (4, queries), (kv_heads, keys), (kv_heads, keys)
    return [torch.randn(2, *size, 64, dtype=torch.bfloat16, device=device) for size in sizes]


def exact(q, k, v, attn_mask=None, **options):
    mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, enable_gqa=True, **options)


def assert_near(found, expected):
    assert found.shape == expected.shape and found.dtype == torch.bfloat16
    assert (found.float() - expected).norm() < 0.06 * expected.norm()


def padding(keys, device="cpu"):
    return (torch.arange(keys, device=device) < torch.tensor([[keys - 9], [5]], device=device))[:, None, None]


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("function", DENSE)
def test_each_function_is_the_native_8_bit_call(function, layout):
    given = inputs(kv_heads=2)
    native = [x.transpose(1, 2).contiguous() for x in given]
    expected, expected_lse = sparsetile.attention(*native, causal=True, scale=0.2, precision="int8", return_lse=True)
    out, lse = function(*(given if layout == "HND" else native), layout, is_causal=True, sm_scale=0.2, return_lse=True)
    assert out.is_contiguous() and lse.shape == (2, 4, 40)
    assert torch.equal(out.transpose(1, 2) if layout == "HND" else out, expected) and torch.equal(lse, expected_lse)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (20, 150), (150, 20), (1, 30)])
def test_causal_is_top_left(queries, keys, device):
    q, k, v = inputs(queries, keys, device=device)
    assert_near(sageattn(q, k, v, is_causal=True), exact(q, k, v, is_causal=True))
    mask = padding(keys, device)
    both = mask & torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    assert_near(sageattn(q, k, v, attn_mask=mask, is_causal=True), exact(q, k, v, both))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["bool", "float", "expanded", "each head", "one row"])
def test_key_padding_runs_in_8_bits(form, device):
    (q, k, v), kept = inputs(device=device), padding(40, device)
    mask = {
        "bool": kept,
        "float": kept.bfloat16().log(),
        "expanded": kept.expand(2, 4, 40, 40),
        "each head": torch.cat([kept.roll(head, 3) for head in range(4)], 1),
        "one row": kept[0, 0],
    }[form]
    hidden = ~(mask.exp() if form == "float" else mask).bool().expand(2, 4, 40, 40)[:, :, 0, :, None]
    with sparsetile.trace() as calls:
        out, lse = sageattn(q, k.masked_fill(hidden, torch.nan), v, attn_mask=mask, return_lse=True)
    assert [call.precision for call in calls] == ["int8"]
    assert_near(out, exact(q, k, v, mask))
    scores = (q.float() @ k.float().mT / 8).masked_fill(hidden.mT, -torch.inf)
    torch.testing.assert_close(lse, scores.logsumexp(3), atol=0.1, rtol=0)


@pytest.mark.parametrize("function", DENSE)
def test_it_stands_in_for_sdpa(function):
    q, k, v = inputs(kv_heads=2)
    mask = torch.randn(40, 40, dtype=torch.bfloat16) * 3
    expected, causal = exact(q, k, v, mask, scale=0.05), exact(q, k, v, is_causal=True)
    assert_near(function(q, k, v, mask, scale=0.05, enable_gqa=True), expected)
    assert_near(function(query=q, key=k, value=v, attn_mask=mask, dropout_p=0.0, is_causal=False, scale=0.05), expected)
    assert_near(function(q, k, v, None, 0.0, True), causal)
    assert_near(function(q, k, v, None, 0.0, is_causal=True), causal)


def test_it_serves_pytorchs_own_attention_layer(monkeypatch):
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(128, 2, dtype=torch.bfloat16), torch.randn(40, 2, 128, dtype=torch.bfloat16)
    options = {"key_padding_mask": ~padding(40)[:, 0, 0], "need_weights": False}
    expected = layer(x, x, x, **options)[0].float()
    monkeypatch.setattr(F, "scaled_dot_product_attention", sageattn)
    with torch.no_grad(), sparsetile.trace() as calls:
        assert_near(layer(x, x, x, **options)[0], expected)
    assert [call.precision for call in calls] == ["int8"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("keys", [None, [30, 0, 7, 140, 9], [50, 4, 0, 20, 9]])
def test_packed_sequences(keys, causal, device):
    queries = [30, 0, 7, 140, 9]
    q, k, v = (x[0] for x in inputs(sum(queries), sum(keys or queries), 2, device))
    starts_q = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device=device)
    starts_k = starts_q.new_tensor([0, *itertools.accumulate(keys)]) if keys else starts_q
    packed = [x.transpose(0, 1) for x in (q, k, v)]
    with sparsetile.trace() as calls:
        out = sageattn_varlen(*packed, starts_q, starts_k, 140, torch.tensor(140), causal, scale=0.1).transpose(0, 1)
    assert [call.precision for call in calls if call.operation == "attention"] == ["int8"]
    parts = out.split(queries, 1), q.split(queries, 1), k.split(keys or queries, 1), v.split(keys or queries, 1)
    for found, *sequence in zip(*parts, strict=True):
        if sequence[1].numel() and found.numel():
            assert_near(found, exact(*sequence, is_causal=causal, scale=0.1))
        else:
            assert not found.any()


@pytest.mark.parametrize(
    ("more", "keywords", "error", "message"),
    [
        ((), {"window_size": (8, 0)}, TypeError, "'window_size'"),
        ((), {"attention_mask": padding(40)}, TypeError, "'attention_mask'"),
        ((), {"dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
        ((None, 0.1), {}, ValueError, "dropout_p must be 0"),
        ((padding(40),), {"attn_mask": padding(40)}, TypeError, "attn_mask"),
        ((), {"scale": 0.1, "sm_scale": 0.2}, ValueError, "sm_scale and scale"),
        (("BHSD",), {}, ValueError, "tensor_layout"),
        ((), {"attn_mask": padding(40).long()}, TypeError, "attn_mask must be bool"),
        ((), {"attn_mask": padding(41), "is_causal": True}, ValueError, "attn_mask must broadcast"),
    ],
)
def test_nothing_is_dropped(more, keywords, error, message):
    with pytest.raises(error, match=message):
        sageattn(*inputs(20), *more, **keywords)


def test_other_refusals_and_harmless_keywords():
    q, k, v = inputs()
    assert torch.equal(sageattn(q, k, v, smooth_k=False, pv_accum_dtype="fp32", window_size=None), sageattn(q, k, v))
    with pytest.raises(ValueError, match="q must have 4 dimensions"):
        sageattn(q[0], k[0], v[0])
    starts = torch.tensor([0, 4])
    for name, value in (("attn_mask", padding(4)), ("return_lse", True)):
        with pytest.raises(TypeError, match=name):
            sageattn_varlen(q[0], k[0], v[0], starts, starts, 4, 4, **{name: value})


def test_it_compiles_whole():
    def run(q, k, v, mask, starts):
        packed = sageattn_varlen(q[0], k[0], v[0], starts, starts.clone(), 4, 4, True)
        return sageattn(q, k, v, mask, 0.0, True), sageattn(q, k, v, attn_mask=mask.repeat(1, 4, 1, 1)), packed

    given = *inputs(), padding(40), torch.tensor([0, 1, 4])
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*given), run(*given)))
