"""SPARSETILE_ATTENTION_PRECISION=int8 applies where 8 bits are faster and nothing trains, and changes no other call."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention import int8, operation
from sparsetile.ops.attention import torch as torch_backend
from sparsetile.ops.attention.api import attention_backward
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.operation import forget_plans
from tests.ops.attention.int8.rounding import assert_identical

VARIABLE, LONG = "SPARSETILE_ATTENTION_PRECISION", 32_768


@pytest.fixture(autouse=True)
def _variable(_isolated, monkeypatch):
    monkeypatch.setenv(VARIABLE, "int8")
    torch.compiler.reset()


@pytest.fixture
def faster(monkeypatch):
    """Every call counts as faster in 8 bits, and PyTorch stands in for the Hopper kernels."""
    monkeypatch.setattr(driver, "off_hopper", lambda tensor: None)
    monkeypatch.setattr(int8, "is_faster", lambda spec: True)
    monkeypatch.setattr(operation.FORWARD, "_substitute", partial(int8.substitute, torch_backend.forward))
    monkeypatch.setitem(operation.FORWARD._backends, "hopper", torch_backend.forward)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def chosen(launches):
    """The record of a call on a pretended H100."""
    if torch.cuda.is_available() or compiler.unavailable():
        pytest.skip("needs NVRTC, and no real GPU")

    def record(queries=LONG, keys=LONG, dim=128, dtype=torch.float16, sequences=None, **options):
        q, k = (torch.empty(1, tokens, 2, dim, dtype=dtype) for tokens in (queries, keys))
        with sparsetile.trace() as calls:
            if sequences:
                starts = torch.arange(sequences + 1, dtype=torch.int32) * (keys // sequences)
                sparsetile.attention_varlen(q[0], k[0], k[0], starts, starts, queries, keys, **options)
            else:
                sparsetile.attention(q, k, k, **options)
        return calls[-1]

    return record


@pytest.fixture
def q():
    return torch.randn(1, 40, 2, 16)


def attend(q, **options):
    return sparsetile.attention(q, q, q, **options)


def precisions(calls):
    return [call.precision for call in calls if call.operation == "attention"]


def mask_of(block):
    return BlockMask(torch.ones(1, 1, LONG // block, LONG // block, dtype=torch.uint8), block)


def test_long_calls_on_a_hopper_gpu_run_in_8_bits(chosen):
    padding = torch.ones(LONG, dtype=torch.bool)
    for options in ({}, {"causal": True}, {"block_mask": mask_of(128)}, {"bias": padding}, {"sequences": 2}):
        assert chosen(**options)[1:4] == ("hopper", "int8", None), options


OTHERS = {
    "short": lambda: {"queries": 256, "keys": 256},
    "decoding": lambda: {"queries": 1},
    "few keys": lambda: {"keys": 77},
    "a narrow window": lambda: {"window": (128, 0)},
    "short packed sequences": lambda: {"sequences": 256},
    "a block mask on half the keys": lambda: {"block_mask": mask_of(128), "causal": True},
    "fp32": lambda: {"dtype": torch.float32},
    "wide heads": lambda: {"dim": 256},
    "odd heads": lambda: {"dim": 100},
    "small blocks": lambda: {"block_mask": mask_of(32)},
    "a bias for each head": lambda: {"bias": torch.zeros(2, 1, LONG)},
    "dropout": lambda: {"dropout": 0.1},
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_stay_as_they_were_and_the_trace_says_why(chosen, monkeypatch, name):
    record = chosen(**OTHERS[name]())
    monkeypatch.delenv(VARIABLE)
    assert record[:3] == chosen(**OTHERS[name]())[:3]
    assert record.precision != "int8" and record.reason.startswith("int8 ")


def test_other_back_ends_and_gpus_stay_as_they_were(chosen, monkeypatch):
    with sparsetile.use_backend("portable"):
        assert chosen()[1:3] == ("portable", "fp16")
    monkeypatch.setattr(driver, "gpu", lambda device: driver.Gpu((8, 0), 108))
    assert chosen()[1:3] == ("portable", "fp16")


@pytest.mark.gpu
def test_on_a_real_gpu(device):
    q = torch.randn(1, LONG, 2, 128, device=device, dtype=torch.bfloat16)
    with sparsetile.trace() as calls:
        out = attend(q)
        attend(q.clone().requires_grad_()).sum().backward()
    first = "bf16" if driver.off_hopper(q) else "int8"
    assert precisions(calls) == [first, "bf16"]
    assert_identical(out, attend(q, precision=first))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_cpu_is_never_simulated(q, monkeypatch, dtype):
    out = attend(q.to(dtype))
    monkeypatch.delenv(VARIABLE)
    assert_identical(out, attend(q.to(dtype)))


def test_what_8_bits_refuse_still_works(faster, q, monkeypatch):
    def run():
        out, lse = attend(q, precision="ieee", return_lse=True)
        return (
            attend(q, dropout=0.5, seed_offset=torch.tensor([1, 2])),
            attend(q, bias=q[0, :, 0, :1] * q[0, :, 0, 0]),
            sparsetile.attention_with_cache(q, q, q, torch.tensor([40])),
            attention_backward(out, q, q, q, out, lse),
        )

    results = run()
    monkeypatch.delenv(VARIABLE)
    assert_identical(results, run())


def test_a_bad_call_has_its_usual_error(q):
    with pytest.raises(TypeError, match="k must be a"):
        sparsetile.attention(q, None, q)


def test_the_argument_wins(faster, q):
    with sparsetile.trace() as calls:
        attend(q, precision="bf16")
    assert precisions(calls) == ["bf16"]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_inference_runs_in_8_bits(faster, q, mode, compiled):
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    expected = attend(q, precision="int8")
    with mode():
        assert_identical(function(q.requires_grad_(mode is not nullcontext)), expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sink_logits"])
def test_a_call_that_records_a_gradient_stays_as_it_was(faster, q, name, compiled):
    tensors = {"q": q, "k": q + 1, "v": q - 1, "bias": torch.randn(40), "sink_logits": torch.randn(2)}
    leaf = tensors[name].requires_grad_()
    function = sparsetile.attention
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    outs = function(**tensors), sparsetile.attention(**tensors, precision="ieee")
    assert_identical(*[(out, *torch.autograd.grad(out.square().sum(), leaf)) for out in outs])


def test_function_transforms_stay_as_they_were(faster, q):
    def gradient(**options):
        return torch.func.grad(lambda x: torch.vmap(partial(attend, **options))(x).square().sum())(q[None])

    assert_identical(gradient(), gradient(precision="ieee"))


@pytest.mark.parametrize("reentrant", [False, True], ids=["not reentrant", "reentrant"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_two_runs_of_checkpointing_agree(faster, q, reentrant, compiled):
    """Also in calls that record no gradient in either run, and in a graph that inference has used before."""
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend

    def layer(x, function=function):
        with torch.no_grad():
            unrecorded = function(x)
        return function(x) * function(x.detach()) * unrecorded

    def results(run):
        out = run(leaf := q.clone().requires_grad_())
        out.sum().backward()
        return out, leaf.grad

    with torch.no_grad():
        layer(q)
    with sparsetile.trace() as calls:
        found = results(partial(checkpoint, layer, use_reentrant=reentrant))
    assert precisions(calls) == ["ieee"] * 6
    assert_identical(found, results(partial(layer, function=partial(attend, precision="ieee"))))


def test_a_programs_own_autograd_function_gets_the_log_sum_exp_that_its_backward_pass_needs(faster, q):
    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return attend(x, return_lse=True)

    assert_identical(Attend.apply(q.requires_grad_()), attend(q, precision="ieee", return_lse=True))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize(("training", "expected"), [(False, "int8"), (True, "ieee")])
def test_context_parallel_attention(faster, q, tmp_path, training, expected):
    from sparsetile.integrations.distributed import context_parallel_attention

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with sparsetile.trace() as calls:
            context_parallel_attention(q.requires_grad_(training), q, q)
    finally:
        torch.distributed.destroy_process_group()
    assert precisions(calls) == [expected]
