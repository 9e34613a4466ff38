"""A job ten times the size takes about ten times the time and memory, not a hundred. `pytest -s` shows the ratios."""

import time
from functools import partial

import pytest
import torch

import sparsetile as st
from tests.ops.moe.oracle import float_weights, routed
from tests.ops.sparse24.oracle import draw_2_4

MOST_TIME, MOST_MEMORY = 30, 12  # A small job fits in caches that a large one does not.
FIXED_BYTES = 2**21  # Only a long cache's decoding has a workspace on a GPU, and the number of SMs bounds it.


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float16 if device.type == "cuda" else torch.float32)


def heads(device):
    """A GPU needs more work than a CPU before its time is that of the kernels."""
    return 16 if device.type == "cuda" else 1


def training(attend, *inputs):
    leaves = [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, leaves[0].detach())


def block_sparse_attention(device, n):
    mask = st.BlockMask.streaming(n, n, sink_blocks=1, local_blocks=2, device=device)
    return training(partial(st.attention, block_mask=mask, causal=True), *randn(device, 3, 1, n, heads(device), 64))


def windowed_attention(device, n):
    return training(partial(st.attention, window=(128, 0)), *randn(device, 3, 1, n, heads(device), 64))


def packed_attention(device, n):
    starts = torch.arange(0, n + 1, 64, device=device)
    return training(
        lambda *qkv: st.attention_varlen(*qkv, starts, starts, 64, 64), *randn(device, 3, n, heads(device), 64)
    )


def decoding(device, n):
    lengths, table = torch.full((1,), n, device=device), torch.randperm(n // 16, device=device)[None]
    caches = randn(device, 2, n // 16, 16, 4, 64)
    return partial(st.attention_with_cache, randn(device, 1, 1, 8, 64), *caches, lengths, block_table=table)


def selection(device, n):
    return partial(st.select_blocks, randn(device, 1, 1024, 2, 64), randn(device, 1, n, 2, 64))


def softmax(device, n):
    return partial(st.softmax, randn(device, n, 256 * heads(device)))


def smoothquant(device, n):
    return partial(st.moe_smoothquant, *routed(n, 128 * heads(device), 8, 2, device))


def experts(device, n):
    layer = st.QuantizedExperts.from_float(*float_weights(4, 64, 32), None).to(device)
    x, _, ids = routed(n, 64, 4, 2, device)
    return partial(layer, x, ids, randn(device, n, 2))


def sparse_linear(device, n):
    return partial(st.sparse_linear, randn(device, 16, 128).half(), st.compress_2_4(draw_2_4(n, 128, device=device)))


def prune_and_compress(device, n):
    weight = randn(device, n, 128).half()
    return lambda: st.compress_2_4(st.prune_2_4(weight))


def seconds(job, device):
    clock, wait = (time.perf_counter, torch.cuda.synchronize) if device.type == "cuda" else (time.thread_time, int)
    times = []
    for _ in range(3):
        start = clock()
        job(), wait()
        times.append(clock() - start)
    return min(times)


def peak_bytes(job, device):
    """Beyond the inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), job()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


JOBS = [
    block_sparse_attention,
    windowed_attention,
    packed_attention,
    decoding,
    selection,
    softmax,
    smoothquant,
    experts,
    sparse_linear,
    prune_and_compress,
]


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("build", JOBS, ids=lambda build: build.__name__)
@pytest.mark.parametrize(("where", "usual"), [("cpu", 2048), pytest.param("cuda", 32768, marks=pytest.mark.large)])
def test_ten_times_the_size(one_thread, build, where, usual):
    device = torch.device(where)
    jobs = [build(device, size) for size in (usual, 10 * usual)]
    (short, long), (small, large) = ([measure(job, device) for job in jobs] for measure in (seconds, peak_bytes))
    print(f"\n{build.__name__} on {where}: {long / short:.1f} times the time, {large / small:.1f} times the memory")
    fixed = FIXED_BYTES if build is decoding and where == "cuda" else 0
    assert long < MOST_TIME * short and large < MOST_MEMORY * small + fixed
