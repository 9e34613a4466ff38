"""What a new process needs, and how long its first call takes."""

import os

import pytest
import torch

from tests.processes import run_python

WITHOUT_COMPILERS = """
import sys
import torch

for name in ("triton", "cuda", "cuda.bindings"):
    sys.modules[name] = None
import sparsetile
from sparsetile.runtime import compiler

assert not torch.cuda.is_initialized()
q = torch.randn(1, 40, 2, 64, device="cuda" if torch.cuda.is_available() else "cpu").half().requires_grad_()
with sparsetile.trace() as calls:
    out = sparsetile.attention(q, q, q, causal=True)
out.sum().backward()
assert torch.equal(out[:, 0], q[:, 0]) and q.grad.isfinite().all()
print(calls[0].backend, compiler.unavailable())
"""

FIRST_CALL = """
import time
import torch
import sparsetile

q = torch.randn(1, 512, 4, 128, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
with sparsetile.use_backend("hopper"):
    out = sparsetile.attention(q, q, q, causal=True)
torch.cuda.synchronize()
print(time.perf_counter() - start)
torch.testing.assert_close(out[:, 0], q[:, 0])
"""


def test_works_without_triton_and_cuda_bindings():
    assert run_python(WITHOUT_COMPILERS).startswith("torch cuda-bindings is not installed")


@pytest.mark.gpu
def test_the_first_call_is_quick_and_quicker_from_the_cache(tmp_path, capsys):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def first_call():
        # The driver has a cache of NVRTC's results too, which would hide the compilation.
        return float(run_python(FIRST_CALL, SPARSETILE_CACHE_DIR=str(tmp_path), CUDA_CACHE_DISABLE="1"))

    cold = first_call()
    entries = {entry: entry.stat().st_mtime_ns for entry in tmp_path.iterdir()}
    warm = first_call()
    with capsys.disabled():
        print(f"\nfirst attention call: {cold:.2f} s when it compiles, {warm:.3f} s from the cache")
    assert len(entries) == 1
    assert {entry: entry.stat().st_mtime_ns for entry in tmp_path.iterdir()} == entries
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) > 1:
        pytest.skip(f"{cold:.2f} s and {warm:.3f} s; the limits hold on an idle machine, so run this test without -n")
    assert cold < 5
    assert warm < 0.3
