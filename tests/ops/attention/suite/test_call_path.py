"""Tensors that are not what their memory says, function transforms, and the tools that watch a call."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sparsetile
from tests.ops.attention.suite.problems import KERNELS, assert_alike, on


@on()
@pytest.mark.parametrize("wrapped", ["q", "cu_seqlens", "window", "sink_tokens", "alibi_slopes", "block_mask"])
def test_the_result_of_a_functional_collective(make, wrapped):
    q, k, v, starts, _, longest, _ = make.packed([40, 30], dim=16)
    tensors = {"q": q, "cu_seqlens": starts, "window": make.ints([5] * make.heads)}
    tensors |= {"sink_tokens": make.ints([2] * make.heads), "block_mask": make.mask(40, planes=(), share=1).keep}
    tensors["alibi_slopes"] = make.randn(make.heads, dtype=torch.float32).abs()

    def attend(q, cu_seqlens, window, block_mask, **options):
        options |= {"window": (window, 0), "block_mask": sparsetile.BlockMask(block_mask, 128)}
        return sparsetile.attention_varlen(q, k, v, cu_seqlens, cu_seqlens, longest, longest, **options)

    assert torch.equal(attend(**tensors), attend(**tensors | {wrapped: AsyncCollectiveTensor(tensors[wrapped])}))


@on()
def test_a_negated_view_keeps_its_sign(make):
    q, k, v = make.qkv(40)
    assert_alike(sparsetile.attention(q, k, torch._neg_view(v)), -sparsetile.attention(q, k, v))


@on()
def test_a_gradient_of_zeros_without_memory(make):
    leaves = [x.requires_grad_() for x in make.qkv(40)]
    sparsetile.attention(*leaves).sgn().sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@on()
def test_func_grad_and_its_vmap(make):
    q, k, v = make.qkv(24, batch=2, dim=16)

    def loss(q, k, v):
        return sparsetile.attention(q[None], k[None], v[None], causal=True).float().square().sum()

    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(sum(map(loss, *leaves)), leaves)
    gradient = torch.func.grad(loss, (0, 1, 2))
    for actual, first, wanted in zip(torch.vmap(gradient)(q, k, v), gradient(q[0], k[0], v[0]), expected, strict=True):
        assert_alike(actual, wanted)
        assert_alike(first, wanted[0])


def test_slopes_that_need_a_gradient_are_refused_under_vmap():
    q = torch.randn(1, 5, 2, 8)
    mapped = torch.vmap(lambda slopes: sparsetile.attention(q, q, q, alibi_slopes=slopes))
    with pytest.raises(ValueError, match="alibi_slopes receives no gradient"):
        torch.func.grad(lambda slopes: mapped(slopes).sum())(torch.rand(3, 2))


def test_flops_are_counted_as_for_sdpa():
    q, starts = torch.randn(1, 64, 12, 64, requires_grad=True), torch.tensor([0, 16, 64])
    with FlopCounterMode(display=False) as counter:
        out = sparsetile.attention(q, q, q)
        assert counter.get_total_flops() == 12_582_912
        out.sum().backward()
    assert counter.get_total_flops() == 12_582_912 * 3.5
    with FlopCounterMode(display=False) as counter:
        sparsetile.attention_varlen(q[0], q[0], q[0], starts, starts, 64, 64)
    assert counter.get_total_flops() == 4 * 12 * 64 * (16**2 + 48**2)


def test_the_profiler_names_both_passes():
    q = torch.randn(1, 8, 2, 8, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sparsetile.attention(q, q, q).sum().backward()
    names = {event.name for event in profile.events()}
    assert names >= {"sparsetile::attention (torch)", "sparsetile::attention_backward (torch)"}


@on()
def test_trace_names_both_passes(make):
    q, k, v = make.qkv(20)
    with sparsetile.trace() as calls:
        sparsetile.attention(q.requires_grad_(), k, v).sum().backward()
    precision = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "ieee"}[make.dtype]
    expected = [(name, make.backend, precision) for name in ("attention", "attention_backward")]
    assert [(call.operation, call.backend, call.precision) for call in calls] == expected


@on("torch", "hopper-64")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_generator_under_checkpointing_repeats_its_draw_or_is_refused(make, reentrant):
    q, k, v = make.qkv(20)
    own = torch.Generator(make.device)
    default = torch.default_generator if q.is_cpu else torch.cuda.default_generators[make.device.index]

    def gradient(generator, checkpointed):
        def attend(v):
            return sparsetile.attention(q, k, v, dropout=0.5, generator=generator())

        leaf = v.clone().requires_grad_()
        (checkpoint(attend, leaf, use_reentrant=reentrant) if checkpointed else attend(leaf)).sum().backward()
        return leaf.grad

    expected = gradient(lambda: own.manual_seed(5), False)
    assert torch.equal(gradient(lambda: own.manual_seed(5), True), expected)
    default.manual_seed(5)
    assert torch.equal(gradient(lambda: default, True), expected)
    gradient(lambda: own, False)  # That a forward pass once drew from the next state must not excuse it.
    own.manual_seed(5)
    with pytest.raises(RuntimeError, match="seed_offset"):
        gradient(lambda: own, True)


@on(*KERNELS)
def test_a_call_in_a_green_context_follows_the_work_before_it(make):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    q, k, v = make.qkv(300)
    expected, late = sparsetile.attention(q, k, v), torch.zeros_like(q)
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=16, device_id=make.device.index)
    context.set_context()
    try:
        torch.cuda._sleep(10**8)
        out = sparsetile.attention(late.copy_(q), k, v)
        torch.cuda.synchronize()
    finally:
        context.pop_context()
    torch.cuda.synchronize()
    assert torch.equal(out, expected)
