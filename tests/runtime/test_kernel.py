"""What reaches the driver, through the real cuda-bindings and a stand-in for the driver's library."""

import shutil
import subprocess
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from sparsetile.runtime import driver
from tests.processes import run_python

SOURCE = """
struct Params { int value; };
extern "C" __global__ void nothing(const __grid_constant__ Params p) {}
"""

TRITON_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def store(value, dropped: tl.tensor, rest: tl.tuple, ONE: tl.constexpr):
    tl.store(rest[0], value + dropped + rest[1] + rest[2][0] + ONE)
"""

LAUNCHES = """
import ctypes, os, pathlib, sys, threading, torch
from sparsetile.runtime import driver, private
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.form import Form
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.triton_launch import TritonKernel, unspecialized

folder = pathlib.Path(os.environ["FOLDER"])
ctypes.CDLL(str(folder / "libcuda.so.1"))
sys.path.append(str(folder))
from storing import store

streams = iter(range(1, 100))
driver.gpu, private.current_stream = lambda device: driver.Gpu((9, 0), 132), lambda device: next(streams)

private.current_device = lambda: driver.current_context() % 100  # As in CUDA, it follows the context.

def plan(gpu, kernel, blocks, arguments):
    x = Form(0, (1,), (1,), torch.float32, torch.device("cuda", gpu))
    steps = Steps([x])
    steps.launch(kernel, blocks, arguments(x))
    return lambda: steps.returning()([torch.zeros(1)])

kernel = Kernel(Program(folder / "nothing.cu"), "nothing", threads=64, shared_bytes=32)
first, second = plan(1, kernel, 5, lambda x: {"value": 7}), plan(0, kernel, 6, lambda x: {"value": 8})
first()
with driver.on_device(0):
    first(), second()
thread = threading.Thread(target=first)
thread.start(), thread.join()
driver.api().cuCtxPushCurrent(driver.api().CUcontext(201))
first(), second()
driver.api().cuCtxPopCurrent()
for value, size in ((9, 3), (10, 4), (11, 2**40)):
    plan(0, TritonKernel(store, warps=2), 3, lambda x: (value, 1, (x, 0.5, unspecialized(size), None), 1))()
assert driver.current_context() == 100  # The thread has kept the context of its own GPU.
try:
    plan(0, Kernel(kernel.program, "nothing", threads=2048), 1, lambda x: {"value": 0})()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("gcc"), reason="needs gcc, and no real driver")
def test_launches_find_their_gpu_and_stream_from_any_context(nvrtc, folder, tmp_path):
    (tmp_path / "nothing.cu").write_text(SOURCE)
    (tmp_path / "storing.py").write_text(TRITON_SOURCE)
    source = Path(__file__).with_name("stand_in_driver.c")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, check=True)
    assert run_python(LAUNCHES, FOLDER=str(tmp_path), TRITON_INTERPRET="0", CC="/no/compiler").splitlines() == [
        "context 101 stream 1 blocks 5 threads 64 shared 32 value 7 bytes 0",
        "context 101 stream 2 blocks 5 threads 64 shared 32 value 7 bytes 0",
        "context 100 stream 3 blocks 6 threads 64 shared 32 value 8 bytes 0",
        "context 101 stream 4 blocks 5 threads 64 shared 32 value 7 bytes 0",
        "context 201 stream 5 blocks 5 threads 64 shared 32 value 7 bytes 0",  # A green context is kept,
        "context 100 stream 6 blocks 6 threads 64 shared 32 value 8 bytes 0",  # unless it is another GPU's.
        "context 100 stream 7 blocks 3 threads 64 shared 0 value 9 bytes 40",
        "context 100 stream 8 blocks 3 threads 64 shared 0 value 10 bytes 40",
        "context 100 stream 9 blocks 3 threads 64 shared 0 value 11 bytes 48",
        "the CUDA driver failed with CUDA_ERROR_INVALID_VALUE",
    ]


def test_a_launch_keeps_the_attribute_that_it_points_to(monkeypatch):
    """Two threads may each make a plan's binders. The launches of both are cached, but only one set of binders."""

    class Attribute:
        def getPtr(self):
            return id(self)

    monkeypatch.setattr(driver, "_library", mock.Mock())
    attribute = Attribute()
    alive, enqueue = weakref.ref(attribute), driver.launcher(1, 1, 32, 0, attribute)(0, None, None)
    del attribute
    assert alive() is not None
    del enqueue
    assert alive() is None
