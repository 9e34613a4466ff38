"""The torch back end's time and memory follow the blocks that are kept."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparsetile
from sparsetile import BlockMask
from sparsetile.ops.attention.api import describe
from sparsetile.ops.attention.operation import FORWARD
from sparsetile.ops.attention.torch import passes, schedule
from tests.ops.attention.oracle import check_attention


def measure_long_sequence(dtype, planes):
    """Runs in a process of its own, since peak memory is only known for a whole process.

    It takes one thread and counts that thread's own time, which other programs on the machine barely change. Dense
    attention costs the same for every query, so it is timed on a sixteenth of them.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 32_768, 8, 64, dtype=dtype) for _ in range(3))
    keep = torch.rand(planes, 256, 256) < 0.1
    before, start = memory("VmRSS"), time.process_time()
    out = sparsetile.attention(q, k, v, block_mask=BlockMask.from_dense(keep))
    sparse_seconds, extra_bytes = time.process_time() - start, memory("VmHWM") - before

    q, k, v = (x.transpose(1, 2).contiguous() for x in (q[:, -2048:], k, v))
    start = time.process_time()
    torch.nn.functional.scaled_dot_product_attention(q, k, v)
    dense_seconds = 16 * (time.process_time() - start)

    seen = keep[None, :, -1:].repeat_interleave(128, -1)
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, -128:].float(), k.float(), v.float(), seen)
    error = (out[:, -128:].transpose(1, 2) - expected).abs().max() / expected.abs().max()
    return {"sparse": sparse_seconds, "dense": dense_seconds, "extra_bytes": extra_bytes, "error": error.item()}


def memory(field):
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


@pytest.mark.skipif(torch.cuda.is_available(), reason="measures the CPU, and would take cores from the GPU's tests")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "planes"), [("float32", 1), ("bfloat16", 8)])
def test_long_sparse_sequence_is_small_and_beats_dense(dtype, planes, pytestconfig):
    path = os.pathsep.join((str(Path(sparsetile.__file__).parents[1]), str(pytestconfig.rootpath)))
    command = [sys.executable, __file__, dtype, str(planes)]
    figures = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    assert figures["error"] < (1e-5 if dtype == "float32" else 1e-2)
    assert figures["extra_bytes"] < 1e9
    assert figures["sparse"] < figures["dense"]


class Work(TorchDispatchMode):
    """Counts PyTorch's operations and the elements that they return, and finds the largest storage among those."""

    operations = largest = total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.operations, self.largest = self.operations + 1, max([self.largest, *sizes])
        self.total += sum(x.numel() for x in tree_leaves(result) if torch.is_tensor(x) and not operator.is_view)
        return result


def work_of_both_passes(*inputs, **options):
    packing = (
        zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), inputs[3], strict=True)
        if inputs[3:]
        else ()
    )
    call = FORWARD.checked(describe(*inputs[:3], **dict(packing), **options))
    with Work() as work:
        out, lse = passes.forward(call)
        passes.backward(call._replace(out=out, lse=lse, grad_out=out, bias_grad=call.bias is not None))
    return work


def test_short_sequences_are_computed_together():
    lengths = torch.randint(0, 9, (20_000,))
    bounds = torch.cat((lengths.new_zeros(1), lengths.cumsum(0)))
    x = torch.randn(int(bounds[-1]), 2, 16)
    assert work_of_both_passes(x, x, x, (bounds, bounds, 8, 8), causal=True).operations < len(lengths)


def test_nothing_grows_with_pairs_of_tokens(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    tokens = 4096
    x, bias = torch.randn(1, tokens, 1, 8), torch.randn(tokens)
    work = work_of_both_passes(x, x, x, bias=bias, causal=True, alibi_slopes=torch.ones(1), dropout=0.1)
    assert work.largest < tokens**2


def local_ranges(i):
    window = BlockMask.from_ranges(i - 20, i + 1, len(i), block_size=16)
    return window | BlockMask.from_ranges(0, i.clamp(max=4), len(i), block_size=16)


def local_lists(i):
    return BlockMask.streaming(len(i), len(i), sink_blocks=1, local_blocks=2, causal=False, block_size=16)


@pytest.mark.parametrize("build", [local_ranges, local_lists, lambda i: local_lists(i) & local_ranges(i)])
def test_the_work_follows_the_blocks_kept(build):
    short, long = (
        work_of_both_passes(*torch.randn(3, 1, tokens, 1, 2), block_mask=build(torch.arange(tokens))).total
        for tokens in (2**14, 2**16)
    )
    assert long < 4.4 * short


@pytest.mark.parametrize("elements", [1, 40_000])
def test_results_do_not_depend_on_how_the_work_is_cut(monkeypatch, elements):
    monkeypatch.setattr(schedule, "_step_elements", lambda q: elements)
    monkeypatch.setattr(schedule, "_PLANNED_PAIRS", 50)
    q, k, v = (torch.randn(2, tokens, 2, 16) for tokens in (100, 900, 900))
    bias = torch.randn(2, 100, 900).index_fill(2, torch.arange(300), -torch.inf)
    options = {"block_mask": BlockMask.from_dense(torch.rand(2, 2, 29) < 0.8, (64, 32)), "window": (700, 30)}
    with sparsetile.use_backend("torch"):
        check_attention(q, k, v, bias=bias, dropout=0.2, seed_offset=torch.tensor([1, 2]), sink_tokens=40, **options)


if __name__ == "__main__":
    print(json.dumps(measure_long_sequence(getattr(torch, sys.argv[1]), int(sys.argv[2]))))
