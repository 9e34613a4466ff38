from dataclasses import replace

import pytest
import torch

from sparsetile.bench.attention import peers
from sparsetile.bench.attention.cases import Case, Workspace, build_cases, make_problem, random_keep
from sparsetile.bench.attention.jobs import Checker, attention
from sparsetile.bench.attention.reference import Reference
from sparsetile.bench.runner import CheckFailedError, why_missing

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SMALL = Case(2, 150, 4, 16, torch.float32, causal=True, kv_heads=2, sparsity=0.5, block=32, pattern_per_head=True)


def plain(problem):
    """The token mask, and float64 results by autograd."""
    case, tokens = problem.case, torch.arange(problem.case.length)
    visible = problem.keep[:, :, tokens // case.block][..., tokens // case.block] & (tokens <= tokens[:, None])
    q, k, v = inputs = [t.detach().double().requires_grad_() for t in problem.tensors[:3]]
    k, v = (t.repeat_interleave(case.heads // case.key_heads, 2) for t in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / case.head_dim**0.5
    out = torch.einsum("bhij,bjhd->bihd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)
    grads = torch.autograd.grad(out, inputs, problem.tensors.grad_out.double()) if case.gradients else ()
    return {name: t.detach().to(case.dtype) for name, t in zip(("out", "dq", "dk", "dv"), (out, *grads), strict=False)}


def test_the_suites_hold_their_cases():
    core, video, sweep, dense, decode = (build_cases(s, CUDA) for s in ("core", "video", "sweep", "dense", "decode"))
    assert [(c.batch, c.length) for c in core[::3]] == [(8, 2048), (8, 8192), (2, 32768)]
    assert {(c.length, c.sparsity, c.block) for c in video} == {
        (*pair, block) for pair in ((8192, 0.75), (32768, 0.9)) for block in (64, 128)
    }
    last = sweep[-1]
    assert len(sweep) == 140 and (last.batch, last.length, last.sparsity, last.entry) == (8, 65536, 0.95, "drop-in")
    assert len(set(dense)) == 12 and {(c.heads * c.head_dim, c.batch * c.length) for c in dense} == {(2048, 16384)}
    assert [(c.batch, c.queries, c.length, c.key_heads) for c in decode] == [(1, 1, 131072, 8), (64, 1, 4096, 8)]


def test_the_suites_of_masks_wide_heads_and_bias_hold_their_cases():
    masks, wide, bias, long = (build_cases(s, CUDA) for s in ("masks", "wide-heads", "bias", "long-masks"))
    assert [{(c.batch, c.length, c.heads, c.dtype) for c in cases} for cases in (masks, wide, bias, long)] == [
        {(*sizes, torch.bfloat16)} for sizes in ((1, 16384, 16), (2, 8192, 16), (2, 4096, 16), (32, 32768, 4))
    ]
    assert {c.head_dim for c in masks + bias + long} == {128}
    assert [(c.head_dim, c.value_dim, c.causal) for c in wide] == [
        (*dims, causal) for dims in ((256, 256), (192, 128)) for causal in (False, True)
    ]
    assert [(c.block, c.row_blocks, c.causal) for c in long] == [(128, 8, True), (64, 8, True)]


def test_work_counts_narrow_values_and_no_padding():
    problem = make_problem(Case(3, 300, 2, 24, torch.float16, value_dim=8, bias="padding"), CPU)
    assert problem.bias.shape == (3, 1, 1, 300)
    assert problem.work().flops == 3 * 2 * 2 * (24 + 8) * 300 * 200
    assert problem.work().bytes == 3 * 2 * (24 + 8) * 2 * (300 + 200) + 3 * 300


def test_a_new_length_takes_the_nearest_batch():
    assert [c.batch for c in build_cases("core", CUDA, lengths=[100, 65536], sparsities=[0.3])] == [8, 2]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("percent", [0, 50, 90, 99])
def test_each_row_keeps_its_share_of_the_visible_blocks(causal, percent):
    keep = random_keep(replace(SMALL, length=1270, causal=causal, sparsity=percent / 100), CPU)
    expected = [max(1, (100 - percent) * (row + 1 if causal else 40) // 100) for row in range(40)]
    assert keep.sum(-1).tolist() == [[expected] * 4]
    assert not (causal and keep.triu(1).any())
    assert torch.equal(keep[0, 0], keep[0, 1]) == (percent == 0)


def test_work_counts_kept_blocks_only():
    problem = make_problem(Case(3, 80, 2, 8, torch.float16, causal=True, sparsity=0.5, block=32), CPU)
    problem = replace(problem, keep=torch.tensor([[[[1, 0, 0], [1, 0, 0], [1, 0, 1]]]]).bool())
    work = problem.work()
    assert work.flops == 3 * 2 * 4 * 8 * (32 * 32 / 2 + 32 * 32 + 16 * 32 + 16 * 16 / 2)
    assert work.bytes == 3 * 2 * 8 * 2 * (2 * 80 + 2 * 48)
    assert problem.sparsity() == pytest.approx(1 / 3)
    assert replace(problem, case=replace(problem.case, passes="backward")).work().flops == 2.5 * work.flops


def test_cases_of_one_shape_share_their_tensors():
    workspace = Workspace(CPU)
    q = workspace.problem(SMALL).tensors.q
    assert workspace.problem(replace(SMALL, sparsity=0.9), seed=2).tensors.q is q
    assert workspace.problem(SMALL.dense()).tensors.q is q
    assert workspace.problem(replace(SMALL, length=64)).tensors.q.shape[1] == 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [1.25, torch.nan])
@pytest.mark.parametrize(
    ("passes", "name", "token"), [("forward", "out", -1), *(("backward", name, 9) for name in ("dq", "dk", "dv"))]
)
def test_the_check_finds_one_bad_row_in_the_last_head(dtype, factor, passes, name, token):
    problem = make_problem(replace(SMALL, dtype=dtype, passes=passes), CPU)
    reference, results = Reference(problem), plain(problem)
    reference.check(results)
    results[name][-1, token, -1] *= factor
    with pytest.raises(CheckFailedError, match=f"{name} of sequence 1, .* token {token % 150} "):
        reference.check(results)


def test_the_check_finds_an_ignored_mask_or_dropout():
    with pytest.raises(CheckFailedError):
        Checker(make_problem(SMALL, CPU)).peer(lambda problem: peers.sdpa(None, problem))
    checker = Checker(make_problem(replace(SMALL, dropout=0.1, passes="backward"), CPU))
    checker.ours(attention)
    with pytest.raises(CheckFailedError):
        checker.ours(lambda problem: attention(replace(problem, case=replace(problem.case, dropout=0.0))))


def test_peers_get_the_same_mask_as_lists():
    problem = make_problem(SMALL, CPU)
    lists = peers._partial_and_full_lists(problem, problem.keep)
    partial, full = (
        torch.zeros(indices.shape, dtype=torch.bool).scatter(-1, indices.long(), torch.arange(5) < counts[..., None])
        for counts, indices in (lists[:2], lists[2:])
    )
    assert torch.equal(partial | full, problem.keep.expand(2, -1, -1, -1))
    assert not partial.tril(-1).any() and not full.triu().any()


def test_an_absent_or_broken_peer_says_why(monkeypatch, tmp_path):
    (tmp_path / "half_installed.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    assert why_missing("never_installed.part", "it") == "is not installed (pip install it)"
    assert "its_missing_dependency" in why_missing("half_installed", "it")
    present, absent = peers.find_peers(["fa4", "sdpa"], CPU)
    assert [peer.name for peer in present] == ["SDPA"] and absent == {"fa4": "needs a CUDA GPU"}
