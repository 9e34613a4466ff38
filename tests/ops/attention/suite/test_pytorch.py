"""The registered operators, torch.compile, autocast and checkpointing."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparsetile
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, assert_alike, assert_same, on


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    """Records the arguments with which the public functions call each of the library's operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "sparsetile":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def assert_same_as_eager(compiled, eager, *inputs, **options):
    expected = evaluate(eager, *inputs, **options)
    for name, result in evaluate(compiled, *inputs, **options).items():
        assert_alike(result, expected[name])


@on("torch", "portable-cuda", "hopper-128")
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed with options"])
def test_opcheck(make, packed):
    inputs, options = make.qkv(20, 30), {}
    if packed:
        inputs = make.packed([20, 9], [7, 30])
        options = make.score_options() | {"block_mask": make.mask(20, 30, block=64, share=1), "causal": True}
        options |= {"bias": make.randn(20, 30)} if make.backend == "torch" else {}
    with OperatorCalls() as calls:
        evaluate(library_attention, *inputs, deterministic=True, through_lse=packed, **options)
    forward, backward = torch.ops.sparsetile.attention.default, torch.ops.sparsetile.attention_backward.default
    assert set(calls.arguments) == {forward, backward}
    torch.library.opcheck(forward, calls.arguments[forward])
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in calls.arguments[backward]])


@on("torch", "portable-cuda", "hopper-128")
def test_compiled_with_transposed_queries_at_new_lengths(make):
    def function(q, k, v):
        out, lse = library_attention((q * 2).transpose(1, 2), k, v, causal=True)
        return out * 2, lse

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length in (128, 196, 257):
        q, k, v = make.qkv(length)
        assert_same_as_eager(compiled, function, q.transpose(1, 2).contiguous(), k, v)


@on("torch", "hopper-128")
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_one_graph_serves_every_length_and_mask(make, packed):
    def function(*inputs, keep, **options):
        return library_attention(*inputs, block_mask=sparsetile.BlockMask.from_dense(keep, 64), causal=True, **options)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for queries, keys in ((290, 390), (320, 512), (401, 333)):
        inputs = make.packed([queries, 9], [30, keys]) if packed else make.qkv(queries, keys)
        keep = make.mask(queries, keys, block=64).to_dense()
        assert_same_as_eager(compiled, function, *inputs, keep=keep, through_lse=True, **make.score_options())
        counts.add(counter.frame_count)
    assert len(counts) == 1


@on("torch")
def test_compiled_with_a_mask_a_bias_and_windows_as_inputs(make):
    compiled = torch.compile(library_attention, fullgraph=True, backend="aot_eager")
    for length in (100, 150):
        options = {"block_mask": make.mask(length, block=32), "bias": make.randn(length, length)}
        check_attention(*make.qkv(length), function=compiled, window=(make.ints([9, -1, 0, 40]), 3), **options)


@on("torch", "hopper-128")
def test_compiled_inference(make):
    inputs = make.qkv(100)
    with torch.inference_mode():
        out = torch.compile(sparsetile.attention, fullgraph=True, backend="aot_eager")(*inputs, causal=True)
        assert torch.equal(out, sparsetile.attention(*inputs, causal=True))


@on("torch", "torch-cuda", "portable-cuda", *HOPPER)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast(make, compiled):
    dtype = torch.bfloat16 if make.dtype == torch.float32 else make.dtype
    leaves = [x.requires_grad_() for x in replace(make, dtype=torch.float32).qkv(100)]
    narrow = [x.detach().to(dtype).requires_grad_() for x in leaves]
    function = partial(sparsetile.attention, deterministic=True)
    expected = function(*narrow)
    expected.sum().backward()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    with torch.autocast(make.device.type, dtype):
        out = function(*leaves)
        out.sum().backward()
    torch.testing.assert_close(out, expected, rtol=0, atol=0)
    for leaf, twin in zip(leaves, narrow, strict=True):
        torch.testing.assert_close(leaf.grad, twin.grad.float(), rtol=0, atol=0)


@on()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(make, reentrant):
    inputs, function = make.qkv(70), partial(sparsetile.attention, causal=True, deterministic=True)
    results = []
    for run in (function, partial(checkpoint, function, use_reentrant=reentrant)):
        leaves = [x.clone().requires_grad_() for x in inputs]
        run(*leaves).square().sum().backward()
        results.append({name: leaf.grad for name, leaf in zip("qkv", leaves, strict=True)})
    assert_same(*results)


@on()
@pytest.mark.parametrize("index", range(3), ids=list("qkv"))
def test_only_one_input_needs_a_gradient(make, index):
    inputs = make.qkv(40)
    everything = [x.clone().requires_grad_() for x in inputs]
    inputs[index].requires_grad_()
    for tensors in (inputs, everything):
        sparsetile.attention(*tensors).square().sum().backward()
    assert_alike(inputs[index].grad, everything[index].grad)
