"""What the Triton back ends refuse, and why."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import sparsetile
from sparsetile.ops.attention.portable.tiling import unsupported_tiles
from sparsetile.runtime import triton_support as support
from sparsetile.runtime.driver import Gpu


@pytest.mark.parametrize(
    ("dtype", "forced", "mode", "feature"),
    [
        (torch.float16, "portable", "interpreted", None),
        (torch.float64, "portable", "interpreted", "float64"),
        (torch.bfloat16, "portable", "interpreted", "bfloat16 under Triton's interpreter"),
        (torch.float16, "", "interpreted", "cpu tensors"),
        (torch.float16, "portable", "compiled", "cpu tensors without Triton's interpreter (TRITON_INTERPRET=1)"),
        (torch.float16, "portable", "missing", "running without Triton (pip install triton)"),
    ],
)
def test_cpu_tensors(monkeypatch, dtype, forced, mode, feature):
    monkeypatch.setattr(support, "triton_mode", lambda: mode)
    assert support.unsupported_tensor(torch.empty(0, dtype=dtype), forced) == feature


@pytest.mark.parametrize(("capability", "refused"), [(75, True), (80, False), (120, False)])
def test_gpus(monkeypatch, capability, refused):
    monkeypatch.setattr(support, "triton_mode", lambda: "compiled")
    monkeypatch.setattr(support, "gpu_of", lambda device: Gpu(divmod(capability, 10), 40))
    q = SimpleNamespace(dtype=torch.float16, is_cuda=True, is_cpu=False, device=None)
    assert bool(support.unsupported_tensor(q, "")) == refused


def test_a_grid_that_would_overflow():
    assert unsupported_tiles(70_000 * 32, 2) is None
    assert "2**31" in unsupported_tiles(70_000 * 32, 140_000)


def test_imports_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "from sparsetile.ops.attention import portable\n"
        "from sparsetile.runtime.triton_support import triton_mode; print(triton_mode())"
    )
    source = Path(sparsetile.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=source, text=True).strip() == "missing"
