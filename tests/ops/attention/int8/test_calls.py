"""What 8 bits refuse, and how their calls behave: repeats, graphs, compilers and memory."""

import struct
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from sparsetile import BlockMask
from sparsetile.ops.attention.api import attention_backward
from sparsetile.runtime import compiler, kernel
from tests.ops.attention.int8.rounding import EVERYWHERE, assert_identical, attend
from tests.ops.attention.oracle import library_attention
from tests.ops.attention.suite.problems import KERNELS, capture, on

in_8_bits = partial(library_attention, precision="int8")


def step(inputs, keep, valid):
    """Builds a mask and attends, with nothing else that could wait for the GPU."""
    return in_8_bits(*inputs, block_mask=BlockMask.from_dense(keep, 64), bias=valid, causal=True)


def problem(make, packed, queries=450, keys=530):
    inputs = make.packed([queries, 33], [70, keys]) if packed else make.qkv(queries, keys)
    return inputs, make.mask(queries, keys, block=64).to_dense(), make.flags(2, 1, 1, keys, share=0.9)


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sink_logits"])
def test_the_forward_pass_runs_with_gradients_enabled_and_the_backward_pass_raises(make, name):
    tensors = dict(zip("qkv", make.qkv(20), strict=True))
    tensors |= {"bias": make.randn(20, dtype=torch.float32), "sink_logits": make.randn(make.heads)}
    expected = in_8_bits(**tensors)
    tensors[name].requires_grad_()
    results = in_8_bits(**tensors)
    assert_identical(results, expected)
    for result in results:
        with pytest.raises(RuntimeError, match='precision="int8" is for inference'):
            result.sum().backward(retain_graph=True)
    assert tensors[name].grad is None


@on("torch")
def test_the_backward_pass_raises_even_where_a_bias_made_the_call_run_in_16_bits(make):
    q, k, v = make.qkv(20)
    out, _ = in_8_bits(q.requires_grad_(), k, v, bias=make.randn(20, 20))
    with pytest.raises(RuntimeError, match='precision="int8" is for inference'):
        out.sum().backward()


@on("torch", "hopper-128")
def test_a_compiled_backward_pass_raises_only_when_it_runs(make):
    torch.compiler.reset()
    q, k, v = make.qkv(20)
    out, _ = torch.compile(in_8_bits, fullgraph=True, backend="aot_eager")(q.requires_grad_(), k, v)
    with pytest.raises(RuntimeError, match='precision="int8" is for inference'):
        out.sum().backward()


@on("torch", "hopper-128")
def test_refusals(make):
    q, k, v = make.qkv(20)
    out, lse = in_8_bits(q, k, v)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        attention_backward(out, q, k, v, out, lse, precision="int8")
    with pytest.raises(ValueError, match=r"takes no dropout; got dropout=0\.1"):
        in_8_bits(q, k, v, dropout=0.1)
    with pytest.raises(TypeError, match="got float64"):
        in_8_bits(q.double(), k.double(), v.double())


@on("torch", "torch-cuda", *KERNELS)
@pytest.mark.parametrize("block", [None, 64, 128])
def test_results_repeat(make, block):
    batch, heads, count = (6, 16, 20) if make.backend != "torch" else (1, 2, 2)
    inputs = make.qkv(520, 700, batch=batch, heads=heads)
    options = {"block_mask": block and make.mask(520, 700, block=block, planes=(batch, heads)), "causal": True}
    before, first = [x.clone() for x in inputs], attend(*inputs, **options)
    for _ in range(count):
        assert_identical(attend(*inputs, **options), first)
    assert_identical(list(inputs), before)


@on("torch", "torch-cuda")
def test_the_simulation_ignores_autocast_and_pytorchs_matmul_precision(make):
    inputs = [x.bfloat16() for x in make.qkv(150)]
    expected, _ = attend(*inputs)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(make.device.type, torch.bfloat16):
            out, _ = attend(*(x.float() for x in inputs))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert out.dtype == torch.bfloat16 and (out != expected).float().mean() < 0.01


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_graph_replays_read_new_inputs_masks_and_lengths(make, packed):
    inputs, keep, valid = problem(make, packed)
    graph, results = capture(lambda: step(inputs, keep, valid))
    for split in (40, 200, 449):
        new_inputs, *new_masks = problem(make, packed)
        for old, new in zip((*inputs[:3], keep, valid), (*new_inputs[:3], *new_masks), strict=True):
            old.copy_(new)
        if packed:
            inputs[3][1], inputs[4][1] = split, split + 70
        graph.replay()
        assert_identical(results, step(inputs, keep, valid))


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_never_waits_for_the_gpu(make, packed):
    arguments = problem(make, packed)
    expected = step(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(results, expected)


@on("torch", "portable-cuda", "hopper-128")
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_one_compiled_graph_serves_every_length_and_mask(make, packed):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if make.backend == "hopper" else "aot_eager")
    compiled, counts = torch.compile(step, fullgraph=True, dynamic=True, backend=counter), set()
    for lengths in ((290, 390), (320, 512), (401, 333)):
        arguments = problem(make, packed, *lengths)
        assert_identical(compiled(*arguments), step(*arguments))
        counts.add(counter.frame_count)
    assert len(counts) == 1


@on(*KERNELS)
def test_new_lengths_and_masks_compile_nothing(make, monkeypatch):
    import triton

    def run(length):
        x = torch.ones(1, length, 2, make.dim, dtype=make.dtype, device=make.device)
        in_8_bits(x, x, x, block_mask=make.mask(length, planes=(2,), share=0.2), causal=True)

    for length in (1000, 1024, 4096, 8191, 9000):
        run(length)
    built, machine_code, compile_triton = [], kernel.machine_code, triton.compile
    monkeypatch.setattr(kernel, "machine_code", lambda *args: built.append(args) or machine_code(*args))
    monkeypatch.setattr(triton, "compile", lambda *args, **kw: built.append(args) or compile_triton(*args, **kw))
    for length in torch.randint(1000, 9001, (45,), generator=make.generator).tolist():
        run(length)
    assert not built


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
@pytest.mark.parametrize(("queries", "key_heads"), [(4000, 4), (4000, 1), (1000, 4)])
def test_extra_memory_is_at_most_the_inputs_in_8_bits_and_their_scales(make, packed, queries, key_heads):
    sizes = {"heads": 4, "key_heads": key_heads}
    inputs = make.packed([queries] * 2, [4000] * 2, **sizes) if packed else make.qkv(queries, 4000, **sizes)
    in_8_bits(*inputs)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = in_8_bits(*inputs)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - held - sum(x.nbytes for x in results)
    assert extra <= sum(x.numel() + 4 * x.shape[:-1].numel() for x in inputs[:3])


@pytest.fixture
def quantizing(launches):
    """The arguments of the quantising kernel in a call on a pretended H100."""
    if torch.cuda.is_available() or compiler.unavailable():
        pytest.skip("needs NVRTC, and no real GPU")

    def arguments(*inputs, **options):
        in_8_bits(*inputs, **options)
        return next(one.arguments for one in launches if one.kernel.name == "sparsetile_attention_quantize")

    return arguments


@pytest.mark.parametrize(("dim", "bytes_of_a_key"), [(40, 133), (72, 265), (128, 265)])
def test_each_short_sequence_takes_one_whole_group(quantizing, dim, bytes_of_a_key):
    x, starts = torch.empty(800, 1, dim, dtype=torch.float16), torch.arange(0, 801, 8, dtype=torch.int32)
    assert quantizing(x, x, x, starts, starts, 8, 8)["groups"].nbytes <= bytes_of_a_key * (800 + 128 * (100 + 2))


def test_the_hopper_kernels_get_finite_padding_as_minus_infinity(quantizing):
    x, valid = torch.empty(2, 9, 1, 64, dtype=torch.float16), torch.arange(9) < torch.tensor([[4], [7]])
    bias = torch.where(valid, 0.5, -1e4).half()[:, None, None].expand(2, 1, 9, 9)
    found = quantizing(x, x, x, bias=bias)
    assert torch.equal(found["key_bias"], torch.where(valid, 0.5, -torch.inf)[:, None, None])
    assert (*struct.unpack("<3q", found["bias_strides"]), found["bias_key_stride"]) == (9, 0, 0, 1)
