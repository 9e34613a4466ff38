"""Fixtures and markers for the whole suite. Without a GPU, Triton's kernels run in its interpreter."""

import gc
import importlib.util
import os
from typing import Any, NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it is set before any is imported.
os.environ["CUDA_CACHE_DISABLE"] = "1"  # Beside a GPU NVRTC has a cache of its own, whose hits come without a log.
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import sparsetile  # noqa: E402
from sparsetile.runtime import driver, faults, operation, triton_support  # noqa: E402
from sparsetile.runtime.form import Form  # noqa: E402
from sparsetile.runtime.kernel import KernelLaunch  # noqa: E402
from sparsetile.runtime.operation import forget_plans  # noqa: E402
from tests import interpreter  # noqa: E402

if not HAS_GPU and importlib.util.find_spec("triton"):
    interpreter.speed_up()


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks through all of PyTorch and transformers.


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own version of this hook.
def pytest_collection_modifyitems(config, items):
    for item in items:
        large = item.get_closest_marker("large")
        if large and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("large"))
        if not HAS_GPU and (large or item.get_closest_marker("gpu")):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["torch", "portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def backend(request):
    """Forces each back end in turn. To pick some: `@pytest.mark.parametrize("backend", [...], indirect=True)`."""
    if request.param == "hopper" and (not HAS_GPU or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs a Hopper GPU")
    with sparsetile.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(request):
    """The GPU if there is one. A test of the torch back end gets the CPU, unless it is marked `gpu`."""
    on_torch = "backend" in request.fixturenames and request.getfixturevalue("backend") == "torch"
    if not HAS_GPU or (on_torch and not request.node.get_closest_marker("gpu")):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """Every test starts from the same random state and settings, and hands GPU memory back to the other workers."""
    for name in ("SPARSETILE_BACKEND", "SPARSETILE_ATTENTION_PRECISION", "SPARSETILE_CHECK"):
        monkeypatch.delenv(name, raising=False)
    torch.manual_seed(0)
    yield
    monkeypatch.undo()  # A test may have hidden the GPU.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    faults.raise_noted()  # A test that provokes a fault also collects its error, so that no other test gets it.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


class Launched(NamedTuple):
    kernel: Any  # a Kernel or a TritonKernel; both have a `name`
    blocks: int
    arguments: dict  # by name, with the tensors themselves


class Launches(list):
    interpreting = False  # Set it to run Triton's kernels too, in its interpreter.


@pytest.fixture
def launches(monkeypatch):
    """Makes CPU tensors pass for an H100's, and collects each launch unrun."""
    found = Launches()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(driver, "gpu", lambda device: driver.Gpu((9, 0), 132))
    monkeypatch.setattr(triton_support, "_INTERPRETER", driver.Gpu((9, 0), 132))
    monkeypatch.setattr(Form, "is_cuda", True)
    monkeypatch.setattr(Form, "is_cpu", False)
    monkeypatch.setattr(
        KernelLaunch, "interpret", lambda one, t: found.append(Launched(one.kernel, one.blocks, one.arguments(t)))
    )
    if importlib.util.find_spec("triton"):
        from sparsetile.runtime.triton_launch import TritonLaunch

        run = TritonLaunch.interpret

        def record(one, tensors):
            found.append(Launched(one.kernel, one.blocks, one.arguments(tensors)))
            if found.interpreting:
                run(one, tensors)

        monkeypatch.setattr(TritonLaunch, "interpret", record)
    forget_plans()
    yield found
    forget_plans()


@pytest.fixture
def unchecked(monkeypatch):
    """Lets bad values in CPU tensors reach the back ends, as those in a GPU's do."""
    monkeypatch.setattr(operation, "checks_values", lambda tensor: False)


@pytest.fixture
def calls_run(monkeypatch):
    """Collects each call that reaches a plan: its record as `trace` has it, and the checked call with its tensors."""
    found, run = [], operation.Operation._run

    def recording(self, entry, call):
        found.append((entry.record, self._with_scalars(call, entry)))
        return run(self, entry, call)

    monkeypatch.setattr(operation.Operation, "_run", recording)
    return found
