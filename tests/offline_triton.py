"""Compiles the kernels that a call would launch, for a GPU that need not be present.

Triton is either interpreted or compiled for a whole process, so `compile_in_subprocess` starts another one.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from sparsetile.runtime import triton_support as support
from sparsetile.runtime.driver import Gpu
from sparsetile.runtime.form import Form
from sparsetile.runtime.operation import forget_plans

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TENSOR_MEMORY_COLUMNS = 512
GPUS = [gpu if gpu in (80, 90) else pytest.param(gpu, marks=pytest.mark.exhaustive) for gpu in SHARED_BYTES]

_compiled = []


@contextmanager
def compiling_for(capability):
    """Launches on CPU tensors compile for this GPU and do not run. Yields every kernel so compiled in this process."""
    from sparsetile.runtime.triton_launch import TritonLaunch

    forget_plans()
    with (
        mock.patch.object(TritonLaunch, "interpret", lambda launch, _: _compiled.append(launch.compile(capability)[0])),
        mock.patch.object(Form, "is_cpu", False),
        mock.patch.object(Form, "is_cuda", True),
        mock.patch.object(support, "_INTERPRETER", Gpu(divmod(capability, 10), 132)),
    ):
        yield _compiled


def compile_in_subprocess(function, capability, *arguments):
    """Run a module-level `function(*arguments)` under `compiling_for`. Returns a record of each launch's kernel."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    request = json.dumps([function.__module__, function.__name__, capability, arguments])
    command = [sys.executable, "-m", "tests.offline_triton", request]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def assert_fit(kernels, capability):
    assert kernels
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, kernel
        # Four lanes share a row of a product's left operand. `score` says what happens if it is too short for them.
        assert all(4 * width <= terms for terms, width in kernel["operands"]), kernel


def assert_one_swizzle(kernels):
    """`choose_tiling` says why wgmma must not meet two."""
    assert all(kernel["swizzles"] in ([], ["128"]) for kernel in kernels), kernels


def _describe(kernel):
    tensor_memory = getattr(kernel.metadata, "tmem_size", 0) or 0
    record = {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "tensor_memory": tensor_memory,
    }
    code = kernel.asm.get("ttgir", "")
    operands = re.findall(r"x(\d+)x\w+, #ttg.dot_op<\{opIdx = 0, parent = #mma\d*, kWidth = (\d+)", code)
    return record | {
        "swizzles": sorted(set(re.findall(r"swizzlingByteWidth = (\d+)", code))),
        "operands": sorted({(int(terms), int(width)) for terms, width in operands}),
    }


if __name__ == "__main__":
    module, name, gpu, values = json.loads(sys.argv[1])
    with compiling_for(gpu) as compiled, torch.no_grad():
        getattr(importlib.import_module(module), name)(*values)
    print(json.dumps([_describe(kernel) for kernel in compiled]))
