"""No kernel leaves its tensors, whatever lengths and indices it is given. `make sanitize` runs the `bare` tests."""

import ast
import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import sparsetile
from sparsetile.runtime import compiler, plan
from sparsetile.runtime.kernel import Kernel, KernelLaunch
from tests.faults import ignoring_faults
from tests.stress.calls import CALLS, DECLINED, FUSED, WITH_INDICES, Inputs, declined_fusing, differs, each_of
from tests.stress.guards import Guards, poisoning_allocations, separate_workspaces

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

SOURCE = Path(sparsetile.__file__).parent
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ  # The sanitizer sees only where an allocation ends.
WILD = range(14)  # Every bad value, at the even places and at the odd ones.


def wildness(build):
    """Valid values come last too, to show that the others left nothing behind."""
    return [None, *WILD, None] if any(build is found for _, found in WITH_INDICES.values()) else [None, None]


def run(build, device, wild, guards=None):
    torch.manual_seed(0)
    with nullcontext() if wild is None else ignoring_faults():
        return build(Inputs(device, wild=wild, guards=guards))()


def run_guarded(build, device, wild):
    guards = Guards()
    with guards.allocating():
        results = run(build, device, wild, guards)
    guards.check()
    assert wild is not None or not any(x.float().isnan().any() for x in results)
    return results


@pytest.mark.gpu
@each_of(CALLS)
@pytest.mark.parametrize("runner", [run, run_guarded], ids=["bare", "guarded"])
def test_kernels_stay_within_their_tensors(backend, build, device, runner):
    with separate_workspaces() if SANITIZED else nullcontext():
        first, *_, last = [runner(build, device, wild) for wild in wildness(build)]
    assert not differs(last, first)


@pytest.mark.gpu
@each_of(FUSED | DECLINED)
def test_bad_values_reach_the_fused_kernel(backend, build, device, monkeypatch):
    """With a mask it is launched in any case, and returns at once unless the GPU has chosen it."""
    launch, chosen = plan._Launches.run, []

    def recording(group, tensors):
        launch(group, tensors)
        for one in group.launches:
            if isinstance(one, KernelLaunch) and dict(one.kernel.program.defines).get("FUSED"):
                chosen.append(int(choice) if torch.is_tensor(choice := one.arguments(tensors)["fuse"]) else 1)

    monkeypatch.setattr(plan._Launches, "run", recording)
    with separate_workspaces():
        for wild in wildness(build):
            run(build, device, wild)
    assert chosen == [int(build is not declined_fusing)] * len(wildness(build))


def triton_kernels():
    """The Triton functions that return nothing and that no other calls."""
    nodes = [node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    jitted = [
        n
        for n in nodes
        if isinstance(n, ast.FunctionDef) and "triton.jit" in "".join(map(ast.unparse, n.decorator_list))
    ]
    used = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted if ast.unparse(function.returns) == "None"} - used


def cuda_kernels():
    pattern = re.compile(r"void\b.*?(\w+)\(\s*const __grid_constant__")
    found = {path: pattern.findall(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.cu")}
    assert all(found.values()), found
    return {(path, name) for path, names in found.items() for name in names}


@pytest.fixture
def pretended_gpu(launches, monkeypatch):
    """Values go unchecked, as on a GPU. Launches are only listed."""
    if torch.cuda.is_available() or compiler.unavailable():
        pytest.skip("needs NVRTC, and Triton's interpreter, which is off beside a GPU")
    monkeypatch.setattr(Kernel, "resident_clusters", lambda kernel, device, size: 132 // size)
    return launches


@pytest.mark.parametrize(
    "name", [n for n, (backends, _) in CALLS.items() if "hopper" in backends and "select" not in n]
)
def test_repeated_calls_allocate_where_the_tests_can_intervene(pretended_gpu, device, name):
    """No kernel runs here, so a result stays as it was poisoned. Only a selection's is cleared first."""
    call = CALLS[name][1](Inputs(device))
    with sparsetile.use_backend("hopper"), poisoning_allocations():
        results = [call()[0] for _ in range(2)]
    assert all((result.flatten().view(torch.uint8) == 0xFF).all() for result in results)


def test_the_calls_launch_every_kernel(pretended_gpu, device):
    for backends, build in CALLS.values():
        for backend in backends:
            with sparsetile.use_backend(backend):
                run(build, device, None)
    kernels = {launch.kernel for launch in pretended_gpu}
    assert {kernel.name for kernel in kernels if not isinstance(kernel, Kernel)} == triton_kernels()
    assert {(kernel.program.path, kernel.name) for kernel in kernels if isinstance(kernel, Kernel)} == cuda_kernels()
    assert all(kernel.name.startswith("sparsetile_") for kernel in kernels)


@each_of({name: (("portable",), build) for name, (backends, build) in WITH_INDICES.items() if "portable" in backends})
def test_interpreted_kernels_write_only_their_tensors(pretended_gpu, backend, build, device):
    pretended_gpu.interpreting = True
    run_guarded(build, device, wild=1)
