"""How calls behave on a GPU: graphs, waiting, threads, streams, unchecked lengths and compilation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparsetile
from sparsetile import BlockMask
from tests.faults import noting
from tests.ops.attention.oracle import check_attention, evaluate, library_attention
from tests.ops.attention.suite.problems import HOPPER, KERNELS, capture, compiling_nothing, on

BAD_BOUNDS = {
    "past the end": [0, 100, 10**6],
    "negative": [-(10**6), 100, 300],
    "decreasing": [200, 100, 0],
    "extremes": [2**31 - 1, -(2**31), 2**31 - 1],
    "longer than the maximum": [0, 1, 300],
}


def training_step(inputs, keep, **options):
    """Builds a mask and runs both passes, with nothing else that could wait for the GPU."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    mask = BlockMask.from_dense(keep, 64)
    out, lse = library_attention(*leaves, *inputs[3:], block_mask=mask, causal=True, deterministic=True, **options)
    return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, out.detach())


def problem(make, packed=False):
    inputs = make.packed([450, 33], [70, 530]) if packed else make.qkv(450, 530)
    return inputs, make.mask(450, 530, block=64).to_dense()


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_graph_replays_read_new_inputs_masks_and_lengths(make, packed):
    inputs, keep = problem(make, packed)
    graph, results = capture(lambda: training_step(inputs, keep))
    for split in (40, 200, 449):
        new_inputs, new_keep = problem(make, packed)
        for old, new in zip((*inputs[:3], keep), (*new_inputs[:3], new_keep), strict=True):
            old.copy_(new)
        if packed:
            inputs[3][1], inputs[4][1] = split, split + 70
        graph.replay()
        torch.testing.assert_close(results, training_step(inputs, keep), rtol=0, atol=0)


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed with options"])
def test_never_waits_for_the_gpu(make, packed):
    inputs, keep = problem(make, packed)
    options = {}
    if packed:
        options = make.score_options() | {"window": (make.ints([50, -1, 200, 0]), 20), "sink_tokens": 3}
        options["seed_offset"] = options["seed_offset"].cpu()
    expected = training_step(inputs, keep, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = training_step(inputs, keep, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@on(*KERNELS)
def test_runs_on_the_current_stream(make):
    inputs, keep = problem(make)
    expected = training_step(inputs, keep)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A launch on any other stream would overtake the copies.
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        results = training_step(late, keep)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@on(*KERNELS)
@pytest.mark.parametrize("own_stream", [False, True], ids=["default stream", "own streams"])
def test_threads_launch_at_once(make, own_stream):
    problems = [problem(make) for _ in range(4)]
    expected = [training_step(*arguments) for arguments in problems]
    streams = [torch.cuda.Stream() if own_stream else None for _ in problems]
    torch.cuda.synchronize()

    def work(arguments, stream):
        with sparsetile.use_backend(make.backend), torch.cuda.stream(stream):
            return [training_step(*arguments) for _ in range(10)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems, streams))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [[one] * 10 for one in expected], rtol=0, atol=0)


@on(*KERNELS)
def test_attention_is_a_new_threads_first_use_of_the_gpu(make):
    inputs = make.qkv(300)
    sparsetile.attention(*inputs)  # Leaves freed blocks, so that the thread's allocations need no CUDA call either.

    def work():
        with sparsetile.use_backend(make.backend):
            return sparsetile.attention(*inputs)

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(work).result(), sparsetile.attention(*inputs))


@on("torch-cuda", *KERNELS)
@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
def test_lengths_out_of_range_stay_within_the_tensors(make, side):
    """A stray write may hit the bystanders. The valid call at the end shows that the others left nothing behind."""
    buffers = [torch.full((900, *x.shape[1:]), torch.nan).to(x) for x in make.packed([300])[:3]]
    inputs = [buffer[300:600].copy_(make.randn(300, *buffer.shape[1:])) for buffer in buffers]
    bystanders = [torch.ones_like(inputs[0]) for _ in range(16)][::2]
    mask = make.mask(200, block=64, share=1)
    for name, bad in BAD_BOUNDS.items():
        bounds = [make.ints(bad if index == side else [0, 100, 300]) for index in range(2)]
        with noting("seqlen"):
            evaluate(library_attention, *inputs, *bounds, 200, 200, block_mask=mask, causal=True)
        assert all((x == 1).all() for x in bystanders), name
    check_attention(*inputs, make.ints([0, 100, 300]), make.ints([0, 100, 300]), 200, 200, block_mask=mask, causal=True)


@on("torch", "hopper-128")
@pytest.mark.parametrize("bad", BAD_BOUNDS.values(), ids=list(BAD_BOUNDS))
def test_lengths_out_of_range_raise_where_values_are_checked(make, monkeypatch, bad):
    if make.device.type == "cuda":
        monkeypatch.setenv("SPARSETILE_CHECK", "1")
    q, k, v, good, *_ = make.packed([100, 200])
    with pytest.raises(ValueError, match=r"seqlens?_k"):
        sparsetile.attention_varlen(q, k, v, good, make.ints(bad), 200, 200)


@on("portable-cuda", *HOPPER)
def test_new_lengths_and_masks_compile_nothing(make):
    def run(length):
        leaves = [torch.ones(1, length, 2, make.dim, dtype=make.dtype, device=make.device, requires_grad=True)] * 3
        mask = make.mask(length, planes=(2,), share=0.2)
        sparsetile.attention(*leaves, block_mask=mask, causal=True).sum().backward()

    for length in (1000, 1024, 4096, 8191, 9000):
        run(length)
    with compiling_nothing():
        for length in torch.randint(1000, 9001, (45,), generator=make.generator).tolist():
            run(length)
