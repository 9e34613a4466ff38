"""Which back end a call reaches, with which settings, and what autograd may ask of it."""

import logging

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import sparsetile
from sparsetile.ops.attention import operation
from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.api import describe
from sparsetile.ops.attention.call import OPTIONS
from sparsetile.runtime import backends
from sparsetile.runtime.operation import forget_plans


def backend_of(*inputs, **options):
    with sparsetile.trace() as calls:
        sparsetile.attention(*inputs, **options)
    return calls[0].backend


@pytest.fixture
def q():
    return torch.randn(1, 20, 2, 8)


@pytest.fixture
def passes(monkeypatch, calls_run):
    """Every back end takes every call, and lets PyTorch compute it. Each pass is recorded."""
    for name in backends.NAMES:
        monkeypatch.setitem(operation.FORWARD._backends, name, torch_backend.forward)
        monkeypatch.setitem(operation.BACKWARD._backends, name, torch_backend.backward)
    forget_plans()
    yield calls_run
    forget_plans()


@pytest.fixture(params=["eager", "compiled"])
def attend(request):
    torch.compiler.reset()

    def function(q):
        return sparsetile.attention(q, q, q)

    return function if request.param == "eager" else torch.compile(function, fullgraph=True, backend="aot_eager")


def test_the_cpu_runs_on_torch_and_says_why_once(q, caplog, monkeypatch):
    monkeypatch.setattr(backends, "_reported", set())
    forget_plans()
    with caplog.at_level(logging.INFO, "sparsetile"):
        for _ in range(2):
            sparsetile.attention(q, q, q)
    assert backend_of(q, q, q) == "torch"
    assert caplog.messages == [
        f"attention: passed over the {name} back end, which does not support cpu tensors"
        for name in ("hopper", "portable")
    ]
    with sparsetile.use_backend("hopper"), pytest.raises(ValueError, match="forced, but does not support cpu tensors"):
        sparsetile.attention(q, q, q)


def test_the_choice_on_a_hopper_gpu(launches):
    def chosen(dtype=torch.float16, dim=64, queries=32, keys=32, **options):
        return backend_of(*(torch.zeros(1, n, 2, dim, dtype=dtype) for n in (queries, keys, keys)), **options)

    small_blocks = sparsetile.BlockMask(torch.ones(1, 1, 2, 2, dtype=torch.uint8), 16)
    assert {chosen(), chosen(torch.bfloat16, 128), chosen(causal=True, dropout=0.1, softcap=30)} == {"hopper"}
    assert {chosen(torch.float32), chosen(dim=20), chosen(block_mask=small_blocks)} == {"portable"}
    assert {chosen(queries=16, keys=300), chosen(queries=200, keys=8192)} == {"portable"}
    assert {chosen(queries=17, keys=4096), chosen(queries=1, keys=256), chosen(queries=4096, keys=8192)} == {"hopper"}
    with sparsetile.use_backend("hopper"):
        assert chosen(queries=1, keys=300) == "hopper"
    assert chosen(torch.float64) == "torch"


def test_every_option_reaches_the_kernel_in_every_call(launches):
    """Calls that differ in one scalar share no plan, in whichever order they come."""
    q = torch.zeros(1, 32, 2, 64, dtype=torch.float16)
    options = [{"scale": 0.5}, {"softcap": 0.5}, {"softcap": 2.0}, {"sink_tokens": 3}, {"sink_tokens": 4}]
    for given in options * 2:
        sparsetile.attention(q, q, q, **given)
        assert given.items() <= launches[-1].arguments.items()


OTHER_VALUES = {"scale": 0.5, "softcap": 0.5, "dropout": 0.5, "precision": "bf16"}
"""For each scalar option, a value that changes the result."""


@pytest.mark.parametrize("name", backends.NAMES)
@pytest.mark.parametrize("option", [option for option in OPTIONS if option != "deterministic"])
def test_no_back_end_ignores_a_scalar_option(request, name, option):
    """It refuses the option, or else the option changes its result or what its kernels are given."""
    assert option in OTHER_VALUES, f"give {option} a value in OTHER_VALUES"
    launches = [] if name == "torch" else request.getfixturevalue("launches")
    q = torch.randn(1, 32, 2, 64, dtype=torch.float16)

    def effect(**options):
        launches.clear()
        with sparsetile.use_backend(name):
            results = sparsetile.attention(q, q, q, return_lse=True, **options)
        if name == "torch":
            return [x.tolist() for x in results]
        given = [(launch.kernel, tree_leaves(launch.arguments)) for launch in launches]
        return [(kernel, [x for x in leaves if not torch.is_tensor(x)]) for kernel, leaves in given]

    usual = effect()
    assert effect() == usual
    try:
        assert effect(**{option: OTHER_VALUES[option]}) != usual
    except ValueError as error:
        assert "was forced, but does not support" in str(error)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"window": None}, {"window": (None,)}),
        ({"sink_tokens": 1}, {"sink_tokens": True}),
        ({"softcap": 1}, {"softcap": True}),
        ({"block_mask": None}, {"block_mask": False}),
        ({}, {"left": 3}),
    ],
)
def test_a_bad_call_is_refused_after_a_like_good_one(q, good, bad):
    sparsetile.attention(q, q, q, **good)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        sparsetile.attention(q, q, q, **bad)


def test_each_call_follows_use_backend_and_the_variable(attend, passes, q, monkeypatch):
    attend(q)
    with sparsetile.use_backend("torch"):
        attend(q)
    attend(q)
    for name in ("portable", "torch"):
        monkeypatch.setenv("SPARSETILE_BACKEND", name)
        attend(q)
    monkeypatch.delenv("SPARSETILE_BACKEND")
    attend(q)
    assert [record.backend for record, _ in passes] == ["hopper", "torch", "hopper", "portable", "torch", "hopper"]


def test_each_call_follows_the_precision_variable(attend, passes, q, monkeypatch):
    attend(q)
    for name in ("bf16", "tf32", "fp16"):
        monkeypatch.setenv("SPARSETILE_ATTENTION_PRECISION", name)
        attend(q)
    monkeypatch.delenv("SPARSETILE_ATTENTION_PRECISION")
    attend(q)
    assert [call.precision for _, call in passes] == ["ieee", "bf16", "tf32", "ieee", "ieee"]


def test_other_variables_cause_no_compilation(attend, q, monkeypatch):
    expected = attend(q)
    monkeypatch.setenv("SPARSETILE_TEST_UNRELATED", "1")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(attend(q), expected)


def test_backward_keeps_the_choices_that_forward_made(attend, passes, q, monkeypatch):
    monkeypatch.setenv("SPARSETILE_ATTENTION_PRECISION", "tf32")
    with sparsetile.use_backend("portable"):
        out = attend(q.requires_grad_())
    monkeypatch.setenv("SPARSETILE_ATTENTION_PRECISION", "bf16")
    with sparsetile.use_backend("torch"):
        out.sum().backward()
    assert [(record.backend, record.precision) for record, _ in passes] == [("portable", "tf32")] * 2


@pytest.mark.parametrize("during", ["neither", "forward", "backward"])
def test_pytorchs_deterministic_mode_counts_in_either_pass(passes, q, during):
    try:
        torch.use_deterministic_algorithms(during == "forward")
        out = sparsetile.attention(q.requires_grad_(), q, q)
        torch.use_deterministic_algorithms(during == "backward")
        out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert passes[-1][1].deterministic == (during != "neither")


def test_kernels_get_small_tensors_contiguous(launches):
    q, starts = torch.zeros(20, 2, 8).half(), torch.tensor([0, -1, 5, -1, 20], dtype=torch.int32)[::2]
    sparsetile.attention_varlen(q, q, q, starts, starts, 20, 20, sink_logits=torch.ones(1).expand(2))
    received = launches[0].arguments
    assert received["cu_seqlens_k"].is_contiguous() and received["cu_seqlens_k"].tolist() == [0, 5, 20]
    assert received["sink_logits"].is_contiguous()


def test_eager_gradients_are_the_operators(q):
    leaves = [torch.nn.Parameter(x) for x in (q, q + 1, q - 1, torch.randn(20, 20), torch.randn(2))]
    call = operation.FORWARD.checked(describe(*leaves[:3], bias=leaves[3], sink_logits=leaves[4], causal=True))
    eager, registered = (
        torch.autograd.grad(out.square().sum() + lse.sum(), leaves)
        for out, lse in (operation.FORWARD(call), torch.ops.sparsetile.attention(*call))
    )
    torch.testing.assert_close(eager, registered, rtol=0, atol=0)


def test_a_mask_changed_before_backward_is_noticed(q):
    mask = sparsetile.BlockMask.from_dense(torch.ones(2, 2), 16)
    out = sparsetile.attention(q.requires_grad_(), q, q, block_mask=mask)
    mask.keep.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_batched_gradients(q):
    out, upstream = sparsetile.attention(q.requires_grad_(), q, q), torch.randn(3, *q.shape)
    expected = [torch.autograd.grad(out, q, grad, retain_graph=True)[0] for grad in upstream]
    torch.testing.assert_close(torch.autograd.grad(out, q, upstream, is_grads_batched=True)[0], torch.stack(expected))


def test_derivatives_that_do_not_exist_raise_and_are_never_zero(q):
    with forward_ad.dual_level():
        assert sparsetile.attention(q, q, q).shape == q.shape
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            sparsetile.attention(q, q, forward_ad.make_dual(q, q))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: sparsetile.attention(x, q, q), (q,), (q,))
    (grad,) = torch.autograd.grad(sparsetile.attention(q.requires_grad_(), q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_meta_tensors_give_shapes():
    q, v = (torch.empty(2, 9, 4, dim, device="meta", requires_grad=True) for dim in (8, 16))
    out, lse = sparsetile.attention(q, q, v, return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape, q.grad.shape) == (v.shape, (2, 4, 9), q.shape)
