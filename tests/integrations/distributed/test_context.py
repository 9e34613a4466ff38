"""Context parallelism on ordinary tensors. Each `check_` function runs in every process of a group."""

import contextlib
import io
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import sparsetile
from sparsetile import BlockMask
from sparsetile.integrations.distributed import context_parallel_attention, plan_context
from tests.integrations.distributed import problems
from tests.integrations.distributed.problems import problem

pytestmark = pytest.mark.xdist_group("distributed")


class Summed(torch.autograd.Function):
    """Adds up over the processes, in the forward or in the backward pass."""

    @staticmethod
    def forward(ctx, x, group, forward):
        ctx.group, ctx.forward = group, forward
        x = x.clone(memory_format=torch.contiguous_format)
        if forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if not ctx.forward:
            dist.all_reduce(grad, group=ctx.group)
        return grad, None, None


def own_span(tokens, weights, group=None):
    rank, weights = dist.get_rank(group), weights[: dist.get_world_size(group)]
    return tuple(tokens * sum(weights[:end]) // sum(weights) for end in (rank, rank + 1))


def own(x, weights=(1, 1, 1, 1), group=None):
    return x[:, slice(*own_span(x.shape[1], weights, group))]


def on_whole_tensors(function, weights=(1, 1, 1, 1), group=None):
    """Gives `function` this process's tokens, and joins everyone's results and gradients."""

    def whole(q, k, v, **options):
        start, end = own_span(q.shape[1], weights, group)
        for name, option in options.items():
            if isinstance(option, torch.Tensor) and option.requires_grad:
                options[name] = Summed.apply(option, group, False)
        parts = [own(Summed.apply(x, group, False), weights, group) for x in (q, k, v)]
        out, lse = function(*parts, return_lse=True, **options)
        assert out.is_contiguous() and lse.is_contiguous()
        padding = start, q.shape[1] - end
        return tuple(Summed.apply(x, group, True) for x in (F.pad(out, (0, 0, 0, 0, *padding)), F.pad(lse, padding)))

    return whole


def check_matches(name, weights):
    problems.check(on_whole_tensors(context_parallel_attention, weights), *problem(name))


@pytest.mark.parametrize("name", problems.SHAPES)
@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (5, 2, 0, 1)], ids=["even", "uneven"])
def test_matches_one_process(ranks, name, weights):
    ranks.run(check_matches, name, weights)


def test_a_process_may_hold_no_tokens(groups):
    groups["gloo2"].run(check_matches, "masks", (0, 1))


def check_subgroups():
    group = problems.mesh(2, 2).get_group(0)  # ranks 0 and 2, or 1 and 3

    def attend(*qkv, **options):
        return context_parallel_attention(*qkv, group=group, **options)

    problems.check(on_whole_tensors(attend, (3, 2), group), *problem("masks" if dist.get_rank() % 2 else "odd heads"))


def test_groups_work_side_by_side(groups):
    groups["gloo4"].run(check_subgroups)


def check_any_plan(work):
    (q, k, _), _ = problem("every option")
    plan = plan_context(own(q), own(k), work=work)

    def attend(*qkv, **options):
        with mock.patch.object(dist, "all_gather", side_effect=AssertionError("a planned call must not gather")):
            return context_parallel_attention(*qkv, plan=plan, **options)

    problems.check(on_whole_tensors(attend), *problem("every option"))
    return plan.heads


@pytest.mark.parametrize("work", [(9, 9, 1, 1, 1, 1, 1, 1), (1, 50, 2, 1, 3, 7, 1, 2), (0,) * 8])
def test_a_plan_made_for_other_work_is_still_right(ranks, work):
    deals = ranks.run(check_any_plan, work)
    assert len(set(deals)) == 1
    assert sorted(head for hand in deals[0] for head in hand) == list(range(8))


def check_kept_blocks():
    """Returns the blocks that this process's attention was given, and its planned load."""
    keep = torch.eye(16, dtype=torch.bool).repeat(8, 1, 1)
    keep[:4] = True  # In order, the first half of the processes would get all the dense heads.
    mask, q = BlockMask.from_dense(keep, 16), own(torch.randn(1, 256, 8, 8))
    operation = sparsetile.ops.attention.operation
    with mock.patch.object(operation, "FORWARD", wraps=operation.FORWARD) as attend:
        context_parallel_attention(q, q, q, block_mask=mask)
    return int(attend.call_args.args[0].keep.sum()), plan_context(q, q, block_mask=mask).loads[dist.get_rank()]


@pytest.mark.parametrize("size", [2, 4])
def test_heads_are_dealt_by_the_work_in_their_masks(groups, size):
    assert groups[f"gloo{size}"].run(check_kept_blocks) == [(4 * (256 + 16) // size, 1 / size)] * size


def check_mask_function():
    qkv, options = problem("masks")
    block = options["block_mask"].block_size[0]

    def select(q, k):
        first_q, first_k = q[:, ::block, :, 0], k[:, ::block, :, 0].repeat_interleave(q.shape[2] // k.shape[2], 2)
        return BlockMask.from_dense(first_q.mT[..., None] > first_k.mT[..., None, :], block)

    def attend(*parts, block_mask, **options):
        return context_parallel_attention(*parts, block_mask=select, **options)

    problems.check(on_whole_tensors(attend), qkv, options | {"block_mask": select(*qkv[:2])})


def test_a_function_makes_the_mask_from_whole_heads(ranks):
    ranks.run(check_mask_function)


def check_dropout():
    heads, whole = 8, on_whole_tensors(context_parallel_attention)
    q, k, v = problems.dropout_problem(2, heads)
    out = whole(q, k, v, dropout=0.5)[0]  # Every process has the same seed.
    assert problems.distinct_planes(out) == 2 * heads
    assert abs((out != 0).double().mean() - 0.5) < 0.02
    assert not torch.equal(out, whole(q, k, v, dropout=0.5)[0])

    state = torch.tensor([7, 11], device=q.device)
    out = whole(q, k, v.requires_grad_(), dropout=0.5, seed_offset=state)[0]
    hand = list(plan_context(own(q), own(k)).heads[dist.get_rank()])
    expected = problems.shard_mask(state, dist.get_rank(), (2, len(hand), 32, 32), 0.5)
    assert torch.equal((out != 0).transpose(1, 2)[:, hand], expected)
    out.sum().backward()
    torch.testing.assert_close(v.grad[..., 0], out.sum(1).mT)  # Backward drops what forward dropped.


def test_shards_draw_different_dropout_masks(ranks):
    ranks.run(check_dropout)


def check_with_pytorch(feature):
    qkv, options = problem("masks")
    plan = plan_context(own(qkv[0]), own(qkv[1]), **options)

    def attend(*parts, **options):
        return context_parallel_attention(*parts, plan=plan, **options)

    if feature == "autocast":
        with torch.autocast(qkv[0].device.type, torch.bfloat16):
            out = context_parallel_attention(*(own(x).float() for x in qkv), **options)
            torch.testing.assert_close(out, own(sparsetile.attention(*(x.float() for x in qkv), **options)))
    elif feature == "checkpoint":
        problems.check(on_whole_tensors(lambda *a, **o: checkpoint(attend, *a, use_reentrant=False, **o)), qkv, options)
    else:
        backend = "inductor" if problems.on_gpu() else "aot_eager"
        problems.check(on_whole_tensors(torch.compile(attend, fullgraph=True, backend=backend)), qkv, options)


@pytest.mark.parametrize("feature", ["autocast", "checkpoint", "compile"])
@pytest.mark.parametrize("ranks", ["gloo2", pytest.param("nccl1", marks=pytest.mark.gpu)], indirect=True)
def test_works_with_pytorch(ranks, feature):
    ranks.run(check_with_pytorch, feature)


def check_never_waits():
    qkv, options = problem("masks")
    qkv, plan = [x.requires_grad_() for x in qkv], plan_context(*qkv[:2], **options)
    try:
        for mode in ("default", "error"):  # The first call compiles kernels and connects.
            torch.cuda.set_sync_debug_mode(mode)
            context_parallel_attention(*qkv, plan=plan, dropout=0.1, **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.grad.isfinite().all() for x in qkv)


@pytest.mark.gpu
def test_a_planned_call_never_waits_for_the_gpu(groups):
    groups["nccl1"].run(check_never_waits)


def check_example():
    """Returns what it prints. It borrows these processes, in place of torchrun's."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE=str(dist.get_world_size())),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(Path(__file__).parents[3] / "examples" / "context_parallel.py"), run_name="__main__")
    return printed.getvalue()


def test_the_example_balances_two_processes(groups):
    assert groups["gloo2"].run(check_example)[0].count("1000 tokens, 50% of the work") == 2


def check_refusals():
    """Both processes raise each error, or the next call would hang."""
    rank, q = dist.get_rank(), torch.randn(1, 32, 4, 8)
    plan, wider = plan_context(q, q), torch.randn(1, 32, 4 + rank, 8)
    other_group = dist.new_group([0, 1])
    local_mask = BlockMask.from_dense(torch.ones(2, 2), 16)
    own_mask = BlockMask.from_dense(torch.ones(4, 4).tril(rank), 16)
    for error, message, x, options in [
        (ValueError, r"same number of query heads on every rank, got \[4, 5\]", wider, {}),
        (ValueError, r"same dtype on every rank, got \[torch.float32, torch.float64", q.double() if rank else q, {}),
        (ValueError, r"must have shape \(1, 4, 4, 4\) for 64 queries", q, {"block_mask": local_mask}),
        (ValueError, "head 0's work is 14 on rank 0 and 17 on rank 1", q, {"block_mask": own_mask}),
        (ValueError, r"must have shape \(1, 2, 4, 4\)", q, {"block_mask": lambda q, k: local_mask}),
        (ValueError, r"sink_logits must have shape \(4,\)", q, {"sink_logits": torch.zeros(2)}),
        (ValueError, "made for 32 queries, 32 keys and 4 heads .* got 9, 9 and 4", q[:, :9], {"plan": plan}),
        (ValueError, "another group", q, {"plan": plan, "group": other_group}),
        (TypeError, "plan must come from plan_context", q, {"plan": plan.heads}),
        (TypeError, "group must be a ProcessGroup", q, {"group": problems.mesh()}),
        (TypeError, "is_causal", q, {"is_causal": True}),
        (TypeError, "ordinary tensors", dist.tensor.DTensor.from_local(q, problems.mesh()), {}),
    ]:
        with pytest.raises(error, match=message):
            context_parallel_attention(x, x, x, **options)
    for work, message in [([1, 2], "each of the 4 query heads"), ([1, 1, -1, 1], "negative"), ([rank] * 4, "same on")]:
        with pytest.raises(ValueError, match=message):
            plan_context(q, q, work=work)


def test_refusals(groups):
    groups["gloo2"].run(check_refusals)


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_attention(*torch.randn(3, 1, 8, 2, 8))
