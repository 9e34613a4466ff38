"""Forked processes, and many that share one kernel cache."""

import os
import signal
import sys

import pytest
import torch

from sparsetile.runtime import cache, compiler
from tests.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

FORKING = """
import os, resource, signal, traceback
import torch
import sparsetile

torch.set_num_threads(1)  # OpenMP's pool does not survive a fork.

def start(function, *arguments):
    if child := os.fork():
        return child
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def finish(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def work(device):
    x = torch.ones(1, 200, 2, 64, dtype=torch.float16, device=device)
    rows, ids = x[0, :, 0], torch.zeros(200, 1, dtype=torch.int32, device=device)
    mask = sparsetile.select_blocks(x, x, causal=True)
    torch.testing.assert_close(sparsetile.attention(x, x, x, block_mask=mask, causal=True), x)
    torch.testing.assert_close(sparsetile.softmax(x), x / 64)
    assert (sparsetile.moe_smoothquant(rows, rows[:1].float(), ids)[0] == 127).all()
    assert (sparsetile.sparse_linear(rows, sparsetile.compress_2_4(sparsetile.prune_2_4(rows))) == 32).all()
"""

# The system ends the first child at the byte where its entry passes the limit. The others then need that entry.
ONE_IS_KILLED = """
from pathlib import Path
from sparsetile.runtime import compiler

folder = Path(os.environ["SPARSETILE_CACHE_DIR"]).parent
(folder / "fill.cu").write_text('extern "C" __global__ void fill(int* x) { *x = VALUE; }')
programs = [compiler.Program(folder / "fill.cu", (("VALUE", n),)) for n in range(3)]
expected = {program: compiler.compile_program(program, "sm_90a")[0] for program in programs}
reader, writer = os.pipe()

def fetch(program):
    assert compiler.machine_code(program, "sm_90a") == expected[program]

def die_while_writing():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    fetch(programs[2])

def fill(first):
    os.close(writer)
    fetch(programs[first]), fetch(programs[1 - first])
    os.read(reader, 1)
    fetch(programs[2])

children = [start(die_while_writing)] + [start(fill, n % 2) for n in range(7)]
os.close(writer)
print(*map(finish, children))
compiler.compile_program = None
list(map(fetch, programs))
"""


def test_children_work_after_the_parent_imported_and_ran_on_the_cpu(device):
    code = (
        f"work('cpu')\nassert [finish(start(work, {device.type!r})) for _ in range(2)] == [0, 0]\nwork({device.type!r})"
    )
    assert run_python(FORKING + code) == ""


@pytest.mark.skipif(bool(compiler.unavailable()), reason="needs NVRTC")
def test_eight_processes_fill_an_empty_cache_and_one_is_killed_while_writing(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSETILE_CACHE_DIR", str(folder := tmp_path / "kernels"))
    codes = run_python(FORKING + ONE_IS_KILLED, CUDA_CACHE_DISABLE="1")
    assert list(map(int, codes.split())) == [-signal.SIGXFSZ] + [0] * 7
    assert len(list(folder.glob("*.cubin"))) == 3
    (bystander := folder / ".notes.old.tmp").touch()
    cache.write("later", b"")
    assert list(folder.glob(".*")) == [bystander] and len(list(folder.glob("*.cubin"))) == 4


@pytest.mark.gpu
def test_eight_processes_make_their_first_calls_together(tmp_path):
    code = "assert list(map(finish, [start(work, 'cuda') for _ in range(8)])) == [0] * 8"
    run_python(FORKING + code, SPARSETILE_CACHE_DIR=str(tmp_path / "ours"), TRITON_CACHE_DIR=str(tmp_path / "triton"))
    kept = os.listdir(tmp_path / "ours")
    assert len(kept) == (4 if torch.cuda.get_device_capability() == (9, 0) else 1), kept
