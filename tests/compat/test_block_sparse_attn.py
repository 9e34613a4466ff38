import inspect
import math

import pytest
import torch
from torch.fx.experimental import _config as shape_config

from sparsetile.compat import block_sparse_attn as bsa
from sparsetile.compat import flash_attn
from sparsetile.compat.block_sparse_attn import block_sparse_attn_interface, flash_attn_interface
from tests.compat import references as ref
from tests.faults import noting

TYPES = [0, 1, -1, 1, -1, 2]
PLANES = [None, 0, None, 1, None, 1]


class Problem:
    """Six query heads of every kind over two key heads."""

    def __init__(self, device, lengths_q, lengths_k, dim=64, sizes=((1, 1), (0, 2))):
        self.device, self.lengths_q, self.lengths_k = device, lengths_q, lengths_k
        shapes = (sum(lengths_q), 6), (sum(lengths_k), 2), (sum(lengths_k), 2)
        self.qkv = [ref.random(*shape, dim, device=device) for shape in shapes]
        self.starts = ref.starts(lengths_q, device), ref.starts(lengths_k, device)
        self.longest = max(lengths_q), max(lengths_k)
        self.types = torch.tensor(TYPES, dtype=torch.int32, device=device)
        self.sizes = [(7, 7), (7, 7), sizes[0], (7, 7), sizes[1], (7, 7)]
        self.streaming = torch.tensor(self.sizes, dtype=torch.int32, device=device).flatten()
        self.base = torch.rand(len(lengths_q), 2, *(math.ceil(n / 128) for n in self.longest), device=device) < 0.6

    def arguments(self):
        return *self.qkv, *self.starts, self.types, self.streaming, self.base, *self.longest

    def seen(self, causal, in_tokens=False):
        ahead, exists = ref.distances(self.lengths_q, self.lengths_k, self.device)
        seen = (exists & (ahead <= 0) if causal else exists).repeat(1, 6, 1, 1)
        i, j = (torch.arange(n, device=self.device) for n in self.longest)
        row, column = i[:, None] // 128, j // 128
        for b, (sq, sk) in enumerate(zip(self.lengths_q, self.lengths_k, strict=True)):
            end = math.ceil(max(sk - sq, 0) / 128) + 1 + row - max(sq - sk, 0) // 128 if causal else math.ceil(sk / 128)
            for h, (kind, (sink, local)) in enumerate(zip(self.types.tolist(), self.sizes, strict=True)):
                if kind > 0:
                    seen[b, h] &= self.base[b, PLANES[h]][row, column]
                elif kind < 0 and in_tokens:
                    seen[b, h] &= (j < sink) | (ahead[b, 0] > -local)
                elif kind < 0:
                    seen[b, h] &= (column < sink) | ((column >= end - local) & (column < end))
        return seen

    def pad(self, q, k, v):
        return ref.padded(q, self.lengths_q), ref.padded(k, self.lengths_k), ref.padded(v, self.lengths_k)

    def check(self, results, seen, p=0.0):
        out, lse, s_dmask = results
        scores = ref.scores_of(*self.pad(*(x.detach().double() for x in self.qkv))[:2], seen)
        ref.check_lse(lse, scores)
        assert s_dmask.dtype == out.dtype and (s_dmask.numel() > 0) == (p > 0)
        tile = flash_attn_interface._get_block_size(self.device, out.shape[-1], p > 0, False)
        kept = ref.kept_by(ref.unshuffle(s_dmask, tile), scores, p) if p else None
        ref.check_like_the_originals(
            ref.padded(out, self.lengths_q), self.qkv, lambda *qkv: ref.reference(*self.pad(*qkv), seen, kept, p)
        )


@pytest.mark.parametrize(
    ("lengths_q", "lengths_k", "dim", "causal", "p"),
    [
        ((113, 97), (203, 190), 59, True, 0.17),
        ((113, 97), (203, 120), 111, False, 0.17),
        ((1024,), (1023,), 64, True, 0.0),
        ((512, 130, 0), (256, 500, 9), 64, True, 0.0),
        ((300, 130), (520, 260), 64, False, 0.0),
    ],
)
def test_mixed_heads(device, lengths_q, lengths_k, dim, causal, p):
    problem = Problem(device, lengths_q, lengths_k, dim)
    results = bsa.block_sparse_attn_func(*problem.arguments(), p, is_causal=causal, return_attn_probs=True)
    problem.check(results, problem.seen(causal), p)


@pytest.mark.parametrize(("sizes", "p"), [(((4, 37), (0, 1)), 0.0), (((5, 0), (0, 0)), 0.17)])
def test_exact_streaming_beside_block_sparse_heads(device, sizes, p):
    problem = Problem(device, (113, 200), (203, 150), 59, sizes)
    results = bsa.block_sparse_attn_func(*problem.arguments(), p, False, None, True, True, True)
    problem.check(results, problem.seen(causal=True, in_tokens=True), p)


@pytest.mark.parametrize("function", [bsa.block_streaming_attn_func, bsa.token_streaming_attn_func])
def test_streaming_functions_are_causal(device, function):
    in_tokens = function is bsa.token_streaming_attn_func
    problem = Problem(device, (400, 30), (400, 290), sizes=((3, 70), (0, 9)) if in_tokens else ((1, 1), (0, 2)))
    problem.types = problem.types.clamp(max=0)
    arguments = *problem.qkv, *problem.starts, problem.types, problem.streaming, *problem.longest
    results = function(*arguments, return_attn_probs=True)
    problem.check(results, problem.seen(True, in_tokens))
    assert torch.equal(function(*arguments), results[0])


def test_unused_tensors_may_be_none_and_scale_applies(device):
    problem = Problem(device, (70, 9), (70, 30))
    problem.types, problem.streaming, problem.base = torch.zeros_like(problem.types), None, None
    out = bsa.block_sparse_attn_func(*problem.arguments(), softmax_scale=0.3)
    seen = problem.seen(causal=False)
    ref.check_like_the_originals(
        ref.padded(out, (70, 9)), problem.qkv, lambda *qkv: ref.reference(*problem.pad(*qkv), seen, scale=0.3)
    )


def test_dense_heads_alone_return_their_probabilities(device):
    problem = Problem(device, (70, 9), (70, 30))
    problem.types, problem.streaming, problem.base = torch.zeros_like(problem.types), None, None
    results = bsa.block_sparse_attn_func(*problem.arguments(), 0.17, return_attn_probs=True)
    problem.check(results, problem.seen(causal=False), 0.17)


def test_all_heads_share_one_attention_call(device, calls_run):
    bsa.block_sparse_attn_func(*Problem(device, (130,), (130,)).arguments(), deterministic=True)
    assert [record.operation for record, _ in calls_run] == ["head_patterns", "attention"]
    assert (calls_run[1][1].keep.shape, calls_run[1][1].deterministic) == ((1, 6, 2, 2), True)


def test_no_tokens(device):
    out, lse, s_dmask = bsa.block_sparse_attn_func(
        *Problem(device, (0,), (0,)).arguments(), 0.1, return_attn_probs=True
    )
    assert (out.shape, lse.shape, s_dmask.shape) == ((0, 6, 64), (1, 6, 0), (1, 6, 0, 0))


@pytest.mark.parametrize(
    ("field", "change", "error", "message"),
    [
        ("types", lambda t: t[:5], ValueError, r"head_mask_type must have shape \(6,\)"),
        ("types", lambda t: t.tolist(), TypeError, "head_mask_type must be a tensor"),
        ("types", lambda t: t * 2, ValueError, "head 5 plane 3, but base_blockmask has only 2"),
        ("types", torch.ones_like, ValueError, "head 2 plane 2"),
        ("streaming", lambda t: None, ValueError, "streaming_info is None"),
        ("streaming", lambda t: t.float(), TypeError, "streaming_info must have dtype"),
        ("streaming", lambda t: t[:6], ValueError, r"streaming_info must have shape \(12,\)"),
        ("streaming", lambda t: -t, ValueError, "streaming_info must be at least 0"),
        ("base", lambda t: None, ValueError, "base_blockmask is None"),
        ("base", lambda t: t[..., :1], ValueError, r"must have shape \(1, block-sparse heads, 2, 2\)"),
        ("base", lambda t: torch.full(t.shape, -torch.inf, device=t.device), ValueError, "for an additive mask"),
        ("longest", lambda t: (130.0, 130), TypeError, "max_seqlen_q must be an integer"),
    ],
)
def test_bad_arguments(device, monkeypatch, field, change, error, message):
    monkeypatch.setenv("SPARSETILE_CHECK", "1")
    problem = Problem(device, (130,), (130,))
    setattr(problem, field, change(getattr(problem, field)))
    with pytest.raises(error, match=message):
        bsa.block_sparse_attn_func(*problem.arguments())


BAD_HEADS = {  # Each head's type, the fields that change, the heads that are spoiled, and the argument that is named.
    "a plane past the last": ([0, 1, -1, 1, -1, 3], {}, [5], "head_mask_type"),
    "no base": (TYPES, {"base": None}, [1, 3, 5], "head_mask_type"),
    "no streaming_info": (TYPES, {"streaming": None}, [2, 4], "streaming_info"),
    "neither": ([0, 0, -1, 0, 0, 0], {"streaming": None, "base": None}, [2], "streaming_info"),
    "a negative size": ([0, 0, -1, 0, -1, 0], {"sizes": ((1, -1), (0, 2)), "base": None}, [2], "streaming_info"),
}


@pytest.mark.parametrize("in_tokens", [False, True])
@pytest.mark.parametrize(("types", "changes", "spoiled", "argument"), BAD_HEADS.values(), ids=BAD_HEADS)
def test_bad_heads_are_nan_and_the_others_right(device, unchecked, types, changes, spoiled, argument, in_tokens):
    problem = Problem(device, (130, 20), (130, 200), sizes=changes.get("sizes", ((1, 1), (0, 2))))
    vars(problem).update({name: None for name, value in changes.items() if value is None})
    problem.types = torch.tensor(types, dtype=torch.int32, device=device)
    with noting(f"block_sparse_attn_func was given {argument}"):
        out = bsa.block_sparse_attn_func(*problem.arguments(), is_causal=True, exact_streaming=in_tokens)
    problem.types[spoiled] = 0
    expected = bsa.block_sparse_attn_func(*problem.arguments(), is_causal=True, exact_streaming=in_tokens).detach()
    assert not expected.isnan().any()
    expected[:, spoiled] = torch.nan
    torch.testing.assert_close(out.detach(), expected, equal_nan=True, atol=2e-3, rtol=2e-3)


def test_an_additive_base_blockmask_spoils_its_rows(device, unchecked):
    problem = Problem(device, (130,), (130,))
    expected = bsa.block_sparse_attn_func(*problem.arguments()).detach()
    problem.base = problem.base.float()
    problem.base[0, 0, 1, 0], expected[128:, 1] = -torch.inf, torch.nan
    out = bsa.block_sparse_attn_func(*problem.arguments())  # Its own attention call leaves the note alone.
    with noting("block_sparse_attn_func was given base_blockmask"):
        pass
    torch.testing.assert_close(out.detach(), expected, equal_nan=True, atol=2e-3, rtol=2e-3)


def test_exact_streaming_must_be_causal(device):
    with pytest.raises(ValueError, match="exact_streaming needs is_causal=True"):
        bsa.block_sparse_attn_func(*Problem(device, (9,), (9,)).arguments(), exact_streaming=True)


def test_flash_functions_follow_this_librarys_conventions(device):
    problem = Problem(device, (113, 97), (203, 190), 59)
    problem.types = torch.zeros_like(problem.types)
    tail = 0.17, None, True, (-1, -1), None, False, True  # No softcap before alibi_slopes.
    results = bsa.flash_attn_varlen_func(*problem.qkv, *problem.starts, *problem.longest, *tail)
    problem.check(results, problem.seen(causal=True), 0.17)


def test_stacked_flash_functions_convert_their_results(device):
    qkv, starts = ref.random(50, 3, 2, 64, device=device), ref.starts((20, 30), device)
    out, lse, _ = bsa.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens=starts, max_seqlen=30, return_attn_probs=True)
    alone, lse_alone, _ = bsa.flash_attn_qkvpacked_func(qkv[None, 20:], return_attn_probs=True)
    assert lse.shape == (2, 2, 30) and lse[0, :, 20:].isposinf().all()
    torch.testing.assert_close((out[20:], lse[1]), (alone[0], lse_alone[0]), atol=2e-3, rtol=2e-3)
    with pytest.raises(TypeError, match="at most 8 positional"):
        bsa.flash_attn_qkvpacked_func(qkv[None], 0.0, None, False, (-1, -1), 0.0, None, False, False)


def test_names():
    assert len(bsa.__all__) == 10
    for name in bsa.__all__:
        assert getattr(bsa, name) is getattr(block_sparse_attn_interface, name) is getattr(flash_attn_interface, name)
    assert block_sparse_attn_interface._get_block_size("cuda", 64, True, True) == (128, 64)
    for name in flash_attn.__all__:
        assert inspect.signature(getattr(bsa, name)).parameters["softcap"].kind is inspect.Parameter.KEYWORD_ONLY
    positions = list(inspect.signature(bsa.flash_attn_with_kvcache).parameters)[8:13]
    assert positions == ["cache_batch_idx", "softmax_scale", "causal", "window_size", "rotary_interleaved"]


@pytest.mark.parametrize("in_tokens", [False, True])
def test_compiles_whole_with_dynamic_shapes(device, in_tokens):
    def both(*arguments):
        out, lse, _ = bsa.block_sparse_attn_func(*arguments, 0.0, True, None, True, in_tokens, True)
        return out + bsa.flash_attn_varlen_func(
            *arguments[:5], *arguments[8:], 0.0, None, True, deterministic=True
        ), lse

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((300, 40), "default"), ((390, 77), "fail_on_recompile")):
        problem = Problem(device, lengths, lengths)
        with torch.compiler.set_stance(stance), shape_config.patch(use_duck_shape=False):
            runs = [function(*problem.arguments()) for function in (compiled, both)]
        torch.testing.assert_close(*[(*run, *torch.autograd.grad(run[0].sum(), problem.qkv)) for run in runs])


@pytest.mark.gpu
@pytest.mark.parametrize("in_tokens", [False, True])
def test_a_graph_replay_reads_the_new_patterns(device, in_tokens):
    problem = Problem(device, (300, 40), (300, 40))

    @torch.no_grad()
    def call():
        return bsa.block_sparse_attn_func(*problem.arguments(), 0.0, False, None, True, in_tokens, True)[:2]

    before, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = call()
    problem.base.logical_not_()
    problem.streaming += 1
    graph.replay()
    torch.testing.assert_close(replayed, call(), atol=0, rtol=0)
    assert not torch.equal(replayed[0], before[0])
