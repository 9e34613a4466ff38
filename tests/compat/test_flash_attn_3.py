"""Every kernel here runs in bf16, which fp8 inputs need, with a head dim of 64."""

import inspect
import math

import pytest
import torch

from sparsetile.compat import flash_attn_interface as fa3
from sparsetile.compat.flash_attn_3 import _pieces
from tests.compat import references as ref
from tests.faults import noting
from tests.ops.rotary import oracle as rotary

FP8 = torch.float8_e4m3fn
HEADS = 4, 2, 2


def random(*shape, device, dtype=torch.bfloat16):
    """The same numbers on every device."""
    return torch.randn(shape).to(dtype).to(device)


def tensors(tokens_q, tokens_k, device, dtype=torch.bfloat16):
    shapes = zip((tokens_q, tokens_k, tokens_k), HEADS, strict=True)
    return [random(*tokens, heads, 64, device=device, dtype=dtype) for tokens, heads in shapes]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, softmax_scale=0.125, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0, s_aux=None):
    """One sequence in float64: `out (Sq, H, D)` and `lse (H, Sq)`."""
    q, k, v = q.double(), *(x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * softmax_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    own, j = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    left, right = (bound if bound >= 0 else 10**6 for bound in window_size)
    seen = (j >= own - left) & (j <= own + (0 if causal else right))
    if attention_chunk:
        seen &= j // attention_chunk == own // attention_chunk
    weights = scores.exp() * seen
    total = weights.sum(-1) + (0 if s_aux is None else s_aux.double().exp()[:, None])
    return torch.einsum("hij,jhd->ihd", weights / (total + (total == 0))[..., None], v), total.log()


def packed_formula(q, k, v, slots_q, slots_k, used_q=None, used_k=None, **options):
    """An unused query is one with no keys."""
    parts = []
    sequences = q.split(slots_q), k.split(slots_k), v.split(slots_k), used_q or slots_q, used_k or slots_k
    for queries, keys, values, rows, columns in zip(*sequences, strict=True):
        parts.append(formula(queries[:rows], keys[:columns], values[:columns], **options))
        parts.append(formula(queries[rows:], keys[:0], values[:0], **options))
    return joined(parts)


def joined(parts):
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)


def stacked(parts):
    return tuple(map(torch.stack, zip(*parts, strict=True)))


def assert_near(found, exact, share=0.02):
    """bf16 rounds to 0.4% of a value."""
    assert found.shape == exact.shape
    assert (found.double() - exact.double()).abs().max() <= share * exact.abs().max()


def check(found, exact, leaves=(), lse_error=2e-3):
    assert (found[0].dtype, found[1].dtype) == (torch.bfloat16, torch.float32)
    assert_near(found[0], exact[0])
    torch.testing.assert_close(found[1], exact[1].float(), atol=lse_error, rtol=1e-3)
    if leaves:
        upstream = random(*found[0].shape, device=found[0].device)
        gradients = (torch.autograd.grad(out, leaves, upstream.to(out.dtype)) for out in (found[0], exact[0]))
        for ours, expected in zip(*gradients, strict=True):
            assert_near(ours, expected, 0.04)


def learning(*leaves):
    return [x.requires_grad_() for x in leaves]


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (40, 70, {}),
        (70, 40, {"causal": True, "softmax_scale": 0.2}),
        (40, 70, {"window_size": (9, 3), "softcap": 2.0}),
        (40, 70, {"attention_chunk": 24, "causal": True}),
        (70, 40, {"attention_chunk": 24, "window_size": (9, 3)}),
    ],
)
def test_a_batch(device, queries, keys, options):
    qkv = learning(*tensors((2, queries), (2, keys), device))
    found = fa3.flash_attn_func(*qkv, **options, num_splits=3, pack_gqa=True, sm_margin=8, return_attn_probs=True)
    assert len(found) == 2
    check(found, stacked(formula(*one, **options) for one in zip(*qkv, strict=True)), qkv)


@pytest.mark.parametrize("grouped", [False, True])
def test_stacked_qkv_with_sink_logits(device, grouped):
    qkv, s_aux = learning(random(2, 40, 12, 64, device=device), random(4, device=device) + 2)
    if grouped:
        parts = qkv[:, :, :8].split(HEADS, 2)
        found = fa3.flash_attn_qkvpacked_func(qkv[:, :, :8], num_heads_q=4, return_attn_probs=True, s_aux=s_aux)
    else:
        parts = qkv[:, :, :4], qkv[:, :, 4:6], qkv[:, :, 8:10]
        repeated = torch.stack((parts[0], *(x.repeat_interleave(2, 2) for x in parts[1:])), 2)
        found = fa3.flash_attn_qkvpacked_func(repeated, return_attn_probs=True, s_aux=s_aux)
    check(found, stacked(formula(*one, s_aux=s_aux) for one in zip(*parts, strict=True)), [qkv, s_aux])


@pytest.mark.parametrize("chunk", [0, 24])
@pytest.mark.parametrize(
    ("used_q", "used_k"), [(None, None), (None, (9, 0, 5, 20)), ((8, 0, 0, 28), None), ((8, 0, 3, 28), (26, 5, 0, 20))]
)
def test_packed_sequences_that_are_partly_used(device, used_q, used_k, chunk):
    """`max_seqlen` covers only the tokens in use."""
    slots_q, slots_k = (40, 0, 3, 30), (70, 5, 5, 20)
    qkv = learning(*tensors((73,), (100,), device))
    packing = ref.starts(slots_q, device), ref.starts(slots_k, device), max(used_q or slots_q), max(used_k or slots_k)
    counts = [used and integers(used, device) for used in (used_q, used_k)]
    options = {"causal": True, "attention_chunk": chunk}
    found = fa3.flash_attn_varlen_func(*qkv, *packing, *counts, **options, return_attn_probs=True)
    check(found, packed_formula(*qkv, slots_q, slots_k, used_q, used_k, **options), qkv)
    q, k, v = (x.detach() for x in qkv)
    for keys, values, count in zip(k.split(slots_k), v.split(slots_k), used_k or slots_k, strict=True):
        keys[count:] = values[count:] = math.nan
    assert_near(fa3.flash_attn_varlen_func(q, k, v, *packing, *counts, **options), found[0])


@pytest.mark.parametrize("packed_q", [False, True])
def test_a_padded_batch_without_cu_seqlens(device, packed_q):
    q, k, v = tensors((2, 40), (2, 70), device)
    exact = packed_formula(*(x.flatten(0, 1) for x in (q, k, v)), (40, 40), (70, 70), None, (33, 70), causal=True)
    if packed_q:
        q, starts = q.flatten(0, 1), ref.starts((40, 40), device)
    else:
        starts, exact = None, (exact[0].view(q.shape), exact[1].view(4, 2, 40).transpose(0, 1))
    used = integers((33, 70), device)
    check(
        fa3.flash_attn_varlen_func(q, k, v, starts, None, 40, None, None, used, None, True, return_attn_probs=True),
        exact,
    )


@pytest.mark.parametrize("chunk", [0, 24])
@pytest.mark.parametrize(("name", "count"), [("seqused_q", 41), ("seqused_k", 41), ("seqused_k", -1)])
def test_a_bad_count_spoils_only_its_sequence(device, unchecked, monkeypatch, name, count, chunk):
    qkv, starts = tensors((120,), (120,), device), ref.starts((40,) * 3, device)
    options = {"causal": True, "attention_chunk": chunk}
    arguments, bad = (*qkv, starts, starts, 40, 40), {name: integers((40, count, 40), device)}
    monkeypatch.setattr(_pieces, "checks_values", lambda tensor: True)
    with pytest.raises(ValueError, match=f"{name} must be from 0 to"):
        fa3.flash_attn_varlen_func(*arguments, **bad, **options)
    monkeypatch.setattr(_pieces, "checks_values", lambda tensor: False)
    with noting(f"cu_seqlens_{name[-1]}"):
        out = fa3.flash_attn_varlen_func(*arguments, **bad, **options).unflatten(0, (3, 40))
    assert out[1].isnan().all()
    assert_near(out[::2], packed_formula(*qkv, (40,) * 3, (40,) * 3, **options)[0].view(out.shape)[::2])


def descales(device):
    return {f"{name}_descale": (torch.rand(2, 2) + 0.4).to(device) for name in "qkv"}


def real_values(qkv, scales, b):
    factors = (scale[b].repeat_interleave(heads // 2) for scale, heads in zip(scales.values(), HEADS, strict=True))
    return [x.double() * factor[:, None] for x, factor in zip(qkv, factors, strict=True)]


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_with_descales(device, packed):
    qkv, scales = tensors((2, 40), (2, 70), device, FP8), descales(device)
    parts = [formula(*real_values([x[b] for x in qkv], scales, b), causal=True) for b in range(2)]
    options = scales | {"causal": True, "return_attn_probs": True}
    if packed:
        packing = ref.starts((40, 40), device), ref.starts((70, 70), device), 40, 70
        found = fa3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), *packing, **options)
    else:
        found = fa3.flash_attn_func(*qkv, **options)
    check(found, joined(parts) if packed else stacked(parts), lse_error=0.03)


class Serving:
    """Two sequences in rows 2 and 0 of a cache, or in those rows of a page table. Each has left padding."""

    ROWS, STARTS, LENGTHS = (2, 0), (0, 7), (30, 41)

    def __init__(self, device, paged, dtype=torch.bfloat16):
        self.device, self.dense = device, random(2, 3, 64, 2, 64, device=device, dtype=dtype).double()
        self.order = torch.randperm(12).to(device) if paged else None
        self.caches = self.stored().to(dtype)
        names, values = ("cache_batch_idx", "cache_leftpad", "cache_seqlens"), (self.ROWS, self.STARTS, self.LENGTHS)
        self.place = {name: integers(value, device) for name, value in zip(names, values, strict=True)}
        if paged:
            self.place["page_table"] = self.order.argsort().view(3, 4).int()

    def stored(self):
        return self.dense if self.order is None else self.dense.view(2, 12, 16, 2, 64)[:, self.order]

    def append(self, b, k, v):
        """Returns all of the sequence's keys and values."""
        row, end = self.ROWS[b], self.LENGTHS[b] + len(k)
        self.dense[:, row, self.LENGTHS[b] : end] = torch.stack((k.double(), v.double()))
        return self.dense[:, row, self.STARTS[b] : end]


@pytest.mark.parametrize(
    ("queries", "new", "causal", "paged", "positions"),
    [
        (3, 3, True, False, None),
        (3, 3, False, True, (5, 0)),
        ((5, 1), "like the queries", True, True, None),
        ((5, 1), (2, 6), False, True, None),
        ((5, 1), 3, True, True, (5, 0)),
        (3, (0, 6), True, True, None),
    ],
)
@pytest.mark.parametrize("chunk", [0, 12])
def test_appending_with_rotary(device, queries, new, causal, paged, positions, chunk):
    """A number stands for a batch, and a pair for packed tokens."""
    serving, alike = Serving(device, paged), isinstance(new, str)
    new = queries if alike else new
    counts_q, counts_k = ((n, n) if isinstance(n, int) else n for n in (queries, new))
    starts_q, starts_k = (None if isinstance(n, int) else ref.starts(n, device) for n in (queries, new))
    q, k, v = tensors(*((2, n) if isinstance(n, int) else (sum(n),) for n in (queries, new)), device)
    tables, s_aux = [x.to(device) for x in rotary.tables(64, 32, "cpu", torch.bfloat16)], random(4, device=device)
    out, lse, *accumulators = fa3.flash_attn_with_kvcache(
        *(q, *serving.caches, k, v, None, *tables),
        **serving.place,
        cu_seqlens_q=starts_q,
        cu_seqlens_k_new=starts_q if alike else starts_k,
        max_seqlen_q=max(counts_q),
        rotary_seqlens=positions and integers(positions, device),
        causal=causal,
        attention_chunk=chunk,
        scheduler_metadata=fa3.get_scheduler_metadata(2, 5, 64, 4, 2, 64, serving.place["cache_seqlens"]),
        return_softmax_lse=True,
        s_aux=s_aux,
    )
    parts = []
    for b, first in enumerate(positions or serving.LENGTHS):
        one_q, one_k, one_v = (x.flatten(0, -3).split(n)[b] for x, n in ((q, counts_q), (k, counts_k), (v, counts_k)))
        steps = torch.arange(len(one_q), device=device) * (causal or chunk > 0)
        one_q = rotary.rotated(one_q, *tables, first + steps, True)
        one_k = rotary.rotated(one_k, *tables, first + torch.arange(len(one_k), device=device), True)
        parts.append(
            formula(one_q, *serving.append(b, one_k, one_v), causal=causal, attention_chunk=chunk, s_aux=s_aux)
        )
    check((out, lse), stacked(parts) if starts_q is None else joined(parts), lse_error=0.01)
    torch.testing.assert_close(serving.caches, serving.stored().bfloat16())
    assert [x.numel() for x in accumulators] == [0, 0]


def test_appending_to_an_fp8_cache(device):
    """Quarter turns keep the rotated keys exact in fp8."""
    serving, scales = Serving(device, True, FP8), descales(device)
    q, k, v = tensors((2, 3), (2, 3), device, FP8)
    tables = [torch.full((64, 16), value, dtype=torch.bfloat16, device=device) for value in (0, 1)]
    options = serving.place | scales | {"causal": True, "return_softmax_lse": True}
    found = fa3.flash_attn_with_kvcache(q, *serving.caches, k, v, None, *tables, **options)
    q, k = (rotary.rotated(x.double(), *tables, torch.arange(3, device=device), True) for x in (q, k))
    sequences = [real_values((q[b], *serving.append(b, k[b], v[b])), scales, b) for b in range(2)]
    check(found, stacked(formula(*one, causal=True) for one in sequences), lse_error=0.03)
    assert torch.equal(serving.caches.double(), serving.stored())


@pytest.mark.parametrize("shared", [False, True])
def test_an_fp8_cache_reaches_the_kernel_as_it_is(device, calls_run, shared):
    """So do its descales, if they are the same for all sequences, as engines pass them."""
    qkv = tensors((2, 3), (2, 64), device, FP8)
    scales = {name: scale[0].expand(2, -1) if shared else scale for name, scale in descales(device).items()}
    found = fa3.flash_attn_with_kvcache(*qkv, **scales, return_softmax_lse=True)
    check(found, stacked(formula(*real_values([x[b] for x in qkv], scales, b)) for b in range(2)), lse_error=0.03)
    ((_, call),) = calls_run
    assert call.k is qkv[1] and call.v is qkv[2]
    assert (call.k_scales is not None, call.v_scales is not None) == (shared, shared)


@pytest.mark.parametrize("length", [None, 20])
def test_reading_a_cache_whose_length_the_host_knows(device, length):
    q, k, v = tensors((6,), (2, 64), device)
    packing = {"cu_seqlens_q": ref.starts((5, 1), device), "max_seqlen_q": 5}
    out = fa3.flash_attn_with_kvcache(*learning(q), k, v, cache_seqlens=length, **packing, window_size=(30, 0))
    sequences = zip(q.split((5, 1)), k[:, :length], v[:, :length], strict=True)
    assert_near(out, joined([formula(*one, window_size=(30, 0)) for one in sequences])[0])
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("row", [-1, 3, 4])
def test_a_row_that_the_page_table_lacks_is_no_other_row(row):
    serving = Serving("cpu", True)
    serving.place["cache_batch_idx"][1] = row
    with pytest.raises(ValueError, match="must be one of the cache's 12 pages"):
        fa3.flash_attn_with_kvcache(random(2, 1, 4, 64, device="cpu"), *serving.caches, **serving.place)


def test_combine_joins_parts_of_the_keys(device):
    q, k, v = tensors((4,), (30,), device)
    outs, lses = stacked(formula(q, k[part], v[part]) for part in (slice(0, 9), slice(0, 0), slice(9, 30)))
    outs[1] = math.nan
    parts, (exact, exact_lse) = (outs[:, None].float(), lses[:, None].mT.float()), formula(q, k, v)
    out, lse = fa3.flash_attn_combine(*parts)
    torch.testing.assert_close((out[0], lse[0]), (exact.float(), exact_lse.T.float()))
    target = torch.empty_like(q[None])
    assert fa3.flash_attn_combine(*parts, target)[0] is target and torch.equal(target, out.bfloat16())
    assert torch.equal(fa3.flash_attn_combine(*parts, out_dtype=torch.bfloat16)[0], target)
    with pytest.raises(ValueError, match=r"lse_partial \(splits, batch, tokens, heads\)"):
        fa3.flash_attn_combine(parts[0], parts[1][:, :, :3])


def every_path(device):
    """A function of no arguments that takes each path which computes with lengths."""
    q, k, v = tensors((6,), (8,), device, FP8)
    starts_q, starts_k, used = ref.starts((5, 1), device), ref.starts((2, 6), device), integers((2, 5), device)
    caches, scales = [random(12, 16, 2, 64, device=device, dtype=FP8) for _ in "kv"], descales(device)
    options = {"page_table": torch.arange(12, device=device).view(3, 4).int(), "cache_seqlens": used, "max_seqlen_q": 5}
    options |= {"cache_batch_idx": integers((2, 0), device), "cu_seqlens_q": starts_q, "cu_seqlens_k_new": starts_k}
    tables = rotary.tables(64, 32, device, torch.bfloat16)

    def run():
        out = fa3.flash_attn_varlen_func(q, k, v, starts_q, starts_k, 5, 6, None, used, attention_chunk=4, **scales)
        return out, fa3.flash_attn_with_kvcache(q, *caches, k, v, None, *tables, **options, **scales)

    return run


def test_no_value_is_read_on_the_host():
    assert [(out.shape, out.dtype) for out in every_path("meta")()] == [((6, 4, 64), torch.bfloat16)] * 2


def test_it_compiles_whole(device):
    run = every_path(device)
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(), run())


@pytest.mark.gpu
def test_it_replays_in_a_graph(device):
    run, graph = every_path(device), torch.cuda.CUDAGraph()
    expected = run()
    with torch.cuda.graph(graph):
        found = run()
    graph.replay()
    torch.testing.assert_close(found, expected)


def test_transformers_finds_the_sink_logits_in_each_signature():
    for function in (fa3.flash_attn_func, fa3.flash_attn_varlen_func, fa3.flash_attn_with_kvcache):
        assert list(inspect.signature(function).parameters)[-1] == "s_aux"


X, ONE = torch.ones(1, 16, 2, 8), torch.ones(1, 2)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"qv": X}, NotImplementedError, "qv"),
        ({"k_descale": ONE}, ValueError, "k_descale is for torch.float8_e4m3fn inputs"),
        ({"q": X.to(FP8), "v_descale": ONE.T}, ValueError, r"v_descale must have shape \(batch, KV heads\)"),
        ({"q": X.to(FP8)}, TypeError, "k(_cache)? must have dtype torch.float8_e4m3fn"),
        ({"q": X[0]}, ValueError, "q must be .* without cu_seqlens_q"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk"),
        ({"s_aux": 1.0}, TypeError, "s_aux must be a tensor"),
    ],
)
def test_refusals(keywords, error, message):
    for function, names in ((fa3.flash_attn_func, "qkv"), (fa3.flash_attn_with_kvcache, ("q", "k_cache", "v_cache"))):
        with pytest.raises(error, match=message):
            function(**dict.fromkeys(names, X) | keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"page_table": integers([[0, 1]], "cpu")}, ValueError, "page size must be a positive multiple of 16"),
        ({"cache_seqlens": None}, ValueError, "need cache_seqlens"),
        ({"cache_seqlens": 23}, ValueError, "room for 2 new tokens"),
        ({"cu_seqlens_k_new": integers([0, 2], "cpu")}, ValueError, "k must be .* with cu_seqlens_k_new"),
        ({"q": X[0], "cu_seqlens_q": integers([0, 16], "cpu")}, TypeError, "max_seqlen_q must be an integer"),
        ({"rotary_cos": ONE, "rotary_seqlens": integers([0, 0], "cpu")}, ValueError, "rotary_seqlens must have shape"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(keywords, error, message):
    cache = torch.zeros(1, 24, 2, 8)
    arguments = {"q": X, "k_cache": cache, "v_cache": cache, "k": X[:, :2], "v": X[:, :2], "cache_seqlens": 0}
    with pytest.raises(error, match=message):
        fa3.flash_attn_with_kvcache(**arguments | keywords)
    assert not cache.any()
