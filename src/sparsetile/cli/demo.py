"""`sparsetile demo`: block-sparse attention on the best device here, checked and timed."""

import torch

import sparsetile
from sparsetile.bench.attention import peers
from sparsetile.bench.attention.cases import Case, Problem, random_keep, random_tensors
from sparsetile.bench.attention.jobs import Checker, attention, timed_call
from sparsetile.bench.limits import dtype_name
from sparsetile.bench.results import best_device, device_name
from sparsetile.bench.runner import traced
from sparsetile.bench.timing import Effort, race
from sparsetile.cli.terminal import console

_LOCAL_BLOCKS = 2


def _problem(device: torch.device) -> Problem:
    """Each query sees the first block, the latest ones, and a few at random."""
    if device.type == "cuda":
        case = Case(1, 16384, 16, 128, torch.float16, causal=True, sparsity=0.9)
    else:
        case = Case(1, 8192, 2, 64, torch.float32, causal=True, sparsity=0.95)
    streaming = sparsetile.BlockMask.streaming(
        case.length, case.length, sink_blocks=1, local_blocks=_LOCAL_BLOCKS, device=device
    )
    scattered = random_keep(case, device)
    assert scattered is not None
    return Problem(case, random_tensors(case, device), streaming.to_dense() | scattered)


def run_demo() -> int:
    out, device = console(), best_device()
    problem = _problem(device)
    case = problem.case
    assert problem.keep is not None
    out.print(f"Block-sparse attention on {device_name(device)}", style="bold")
    out.print(f"{case.length:,} tokens, {case.heads} heads of {case.head_dim}, {dtype_name(case.dtype)}, causal\n")
    out.print(repr(sparsetile.BlockMask.from_dense(problem.keep, case.block)), soft_wrap=True)
    out.print(f"\nSkipped   {problem.sparsity():.0%} of the visible blocks")
    sparse, backend = traced(lambda: Checker(problem).ours(attention))
    out.print(f"Back end  {backend}")
    out.print("Check     passed: sampled rows match the plain formula in float32")
    dense = timed_call(problem, peers.sdpa(None, problem))
    dense()
    timings = race({"sparse": sparse, "dense": dense}, device, Effort(min_rounds=3))
    sparse_ms, dense_ms = timings["sparse"].ms, timings["dense"].ms
    out.print(f"Time      {sparse_ms:.2f} ms; PyTorch's dense attention takes {dense_ms:.2f} ms")
    out.print(f"Speed-up  {dense_ms / sparse_ms:.1f}x over dense", style="bold")
    return 0
