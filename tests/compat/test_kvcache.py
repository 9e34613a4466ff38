import math

import pytest
import torch

from sparsetile.compat import block_sparse_attn
from sparsetile.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.compat import references as ref
from tests.ops.rotary import oracle as rotary

CAPACITY = 256


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def caches(rows, device, dim=64):
    return torch.randn(2, rows, CAPACITY, 2, dim, device=device, dtype=torch.float16).unbind()


def paged(dense, page=64):
    """Both caches in shuffled pages, and a table with one column more than they need."""
    order = torch.randperm(len(dense[0]) * CAPACITY // page, device=dense[0].device)
    table = torch.nn.functional.pad(order.argsort().view(len(dense[0]), -1), (0, 1)).int()
    return *(cache.view(-1, page, *cache.shape[2:])[order] for cache in dense), table


def check(out, lse, q, keys, values, causal, slopes=None, window=-1):
    """q, keys and values hold one tensor for each sequence; out and lse are padded."""
    lengths_q, lengths_k = [len(x) for x in q], [len(x) for x in keys]
    ahead, seen = ref.distances(lengths_q, lengths_k, out.device)
    seen = seen & ((ahead <= 0) | (not causal)) & ((ahead >= -window) | (window < 0))
    leaves = [torch.nn.utils.rnn.pad_sequence(list(x), batch_first=True) for x in (q, keys, values)]
    bias = None if slopes is None else -slopes[:, None, None] * ahead.abs()
    ref.check_like_the_originals(out, leaves, lambda *x: ref.reference(*x, seen, bias=bias), backward=False)
    if lse is not None:
        ref.check_lse(lse, ref.scores_of(leaves[0].double(), leaves[1].double(), seen, bias=bias))


@pytest.mark.parametrize(("causal", "window", "interleaved"), [(True, -1, True), (False, -1, False), (False, 50, True)])
def test_append_with_rotary_rows_and_left_padding(device, causal, window, interleaved):
    rows, starts, lengths = [2, 0], [0, 17], [113, 203]
    k_cache, v_cache = caches(3, device, 59)
    q, k, v = (ref.random(2, 3, heads, 59, device=device) for heads in (4, 2, 2))
    cos, sin = rotary.tables(CAPACITY, 32, device)
    positions = integers(lengths, device)[:, None] + torch.arange(3, device=device)
    expected_k, expected_v = k_cache.clone(), v_cache.clone()
    slots = integers(rows, device)[:, None], positions
    expected_k[slots], expected_v[slots] = rotary.rotated(k, cos, sin, positions, interleaved).detach(), v.detach()
    slopes = torch.rand(4, device=device) * 0.1
    placement = (integers(values, device) for values in (lengths, rows, starts))
    out, lse = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cos,
        sin,
        *placement,
        None,
        None,
        causal,
        (window, -1),
        0.0,
        interleaved,
        slopes,
        2,
        True,
    )
    torch.testing.assert_close((k_cache, v_cache), (expected_k, expected_v), atol=1e-3, rtol=1e-3)
    assert not out.requires_grad and not k_cache.requires_grad
    q = rotary.rotated(q, cos, sin, positions if causal or window >= 0 else positions[:, :1], interleaved)
    spans = [(row, slice(start, length + 3)) for row, start, length in zip(rows, starts, lengths, strict=True)]
    check(out, lse, q, [k_cache[span] for span in spans], [v_cache[span] for span in spans], causal, slopes, window)


@pytest.mark.parametrize("length", [None, 100, 1])
def test_length_as_an_int_or_the_whole_cache(device, length):
    (k_cache, v_cache), q = caches(2, device), ref.random(2, 3, 4, 64, device=device)
    out, lse = flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=length, causal=True, return_softmax_lse=True)
    check(out, lse, q, k_cache[:, :length], v_cache[:, :length], causal=True)
    early = block_sparse_attn.flash_attn_with_kvcache(q, k_cache, v_cache, *[None] * 4, length, None, None, True)
    assert torch.equal(early, out)


def test_whole_paged_cache(device):
    dense, q = caches(2, device), ref.random(2, 3, 4, 64, device=device)
    k_pages, v_pages, table = paged(dense)
    out = flash_attn_with_kvcache(q, k_pages, v_pages, block_table=table[:, :-1], causal=True)
    check(out, None, q, *dense, causal=True)


def test_varlen_over_pages(device):
    lengths_q, lengths_k = (113, 20), (203, 9)
    dense, q = caches(2, device), ref.random(133, 4, 64, device=device)
    for cache in dense:
        cache[0, 203:] = cache[1, 9:] = math.nan
    k_pages, v_pages, table = paged(dense)
    arguments = q, k_pages, v_pages, ref.starts(lengths_q, device), ref.starts(lengths_k, device), 113, 203
    out, lse, s_dmask = flash_attn_varlen_func(*arguments, causal=True, return_attn_probs=True, block_table=table)
    keys, values = ([row[:n] for row, n in zip(cache, lengths_k, strict=True)] for cache in dense)
    check(ref.padded(out, lengths_q), None, q.split(lengths_q), keys, values, causal=True)
    assert s_dmask.numel() == 0 and lse.shape == (4, 133)
    assert lse.isposinf().all(0).nonzero().flatten().tolist() == list(range(113, 124))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()
    with pytest.raises(ValueError, match="dropout_p must be 0 with a block_table"):
        flash_attn_varlen_func(*arguments, 0.1, block_table=table)


def test_bad_arguments_leave_the_cache_alone():
    cache, new = torch.zeros(1, 16, 1, 8), torch.ones(1, 2, 1, 8)
    cos, sin = rotary.tables(8, 8, "cpu")
    for keywords, message in (
        ({"k": new, "v": new}, "need cache_seqlens"),
        ({"cache_seqlens": 17}, "capacity of 16"),
        ({"rotary_cos": cos, "rotary_sin": sin}, "need new k and v"),
        ({"k": new, "v": new, "cache_seqlens": 0, "rotary_cos": cos}, "given together"),
        ({"k": new, "v": new, "cache_seqlens": 7, "rotary_cos": cos, "rotary_sin": sin}, "hold positions 0 to 7"),
    ):
        with pytest.raises(ValueError, match=message):
            flash_attn_with_kvcache(new, cache, cache, **keywords)
    assert not cache.any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("table", [None, [[1, 0]]])
def test_appending_to_a_full_cache_raises_at_the_call(device, compiled, table):
    """On the meta device no value can be read, so the host alone must know."""
    for place in (device, "meta"):
        cache = torch.zeros((2, 16, 1, 8) if table else (1, 32, 1, 8), device=place)
        new, pages = torch.ones(1, 1, 1, 8, device=place), table and integers(table, place)
        append = torch.compile(flash_attn_with_kvcache, backend="eager") if compiled else flash_attn_with_kvcache
        with pytest.raises(ValueError, match="room for 1 new tokens in the cache's capacity of 32, got 32"):
            append(new, cache, cache, new, new, cache_seqlens=32, block_table=pages)
        assert cache.is_meta or not cache.any()


def test_compiled_code_refuses_backward_over_pages_as_eager_code_does(device):
    q, pages = ref.random(3, 2, 64, device=device), [ref.random(2, 16, 2, 64, device=device) for _ in "kv"]
    packing, table = (ref.starts((3,), device), ref.starts((20,), device), 3, 20), integers([[1, 0]], device)

    def attend(q):
        return q + flash_attn_varlen_func(q, *pages, *packing, block_table=table)

    outs = [function(q) for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*outs)
    for out in outs:
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()


def test_a_rotary_position_past_the_tables_spoils_only_its_sequence(device, unchecked):
    cache, new = torch.zeros(2, 2, 16, 1, 64, device=device).half(), torch.ones(2, 1, 1, 64, device=device).half()
    out = flash_attn_with_kvcache(new, *cache, new, new, *rotary.tables(8, 64, device), integers([0, 8], device))
    assert (out[0] == 1).all() and out[1].isnan().all()
    with pytest.raises(ValueError, match="rotary was given seqlen_offsets"):
        flash_attn_with_kvcache(new, *cache)


def test_the_padding_of_continuous_batching_is_no_fault(device, monkeypatch):
    """transformers fills a CUDA graph's batch with sequences whose length is -1 before their one new token."""
    monkeypatch.setenv("SPARSETILE_CHECK", "1")
    pages, new = torch.zeros(2, 2, 16, 1, 64, device=device).half(), torch.ones(2, 1, 1, 64, device=device).half()
    lengths, table = integers([0, -1], device), integers([[1], [-1]], device)
    out = flash_attn_with_kvcache(new, *pages, new, new, cache_seqlens=lengths, block_table=table, causal=True)
    assert out[:, 0, 0, 0].tolist() == [1, 0] and pages.sum() == pages[:, 1, 0].sum() == 2 * 64


class Decoder:
    def __init__(self, device):
        torch.manual_seed(1)
        self.caches, self.lengths = caches(2, device), integers([5, 130], device)
        self.qkv = [ref.random(2, 3, heads, 64, device=device).detach() for heads in (4, 2, 2)]
        self.tables = rotary.tables(CAPACITY, 64, device)

    def step(self):
        q, k, v = self.qkv
        out = flash_attn_with_kvcache(q, *self.caches, k, v, *self.tables, self.lengths, causal=True)
        self.lengths.add_(3)
        return out


def test_decoding_compiles_whole(device):
    eager, other = Decoder(device), Decoder(device)
    compiled = torch.compile(other.step, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close((compiled(), other.caches), (eager.step(), eager.caches))


@pytest.mark.gpu
def test_decoding_replays_in_a_graph(device):
    eager, other, graph = Decoder(device), Decoder(device), torch.cuda.CUDAGraph()
    torch.testing.assert_close(other.step(), eager.step())
    with torch.cuda.graph(graph):
        out = other.step()
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close((out, other.caches), (eager.step(), eager.caches))
