"""What reaches the driver, through the real cuda-bindings and a stand-in for the driver's library."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.processes import run_python

SOURCE = """
struct Params { int value; };
extern "C" __global__ void nothing(const __grid_constant__ Params p) {}
"""

LAUNCHES = """
import ctypes, os, pathlib, threading
from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.kernel import Kernel

folder = pathlib.Path(os.environ["FOLDER"])
ctypes.CDLL(str(folder / "libcuda.so.1"))
streams = iter(range(1, 100))
driver.card, driver.current_stream = lambda device: driver.Card((9, 0), 132), lambda device: next(streams)

kernel = Kernel(Program(folder / "nothing.cu"), "nothing", threads=64, shared_bytes=32)
kernel.launch(1, 5, {"value": 7})
with driver.on_device(1):
    first, second = kernel.bind(1, 5, {"value": 7}), kernel.bind(1, 6, {"value": 8})
    first()
with driver.on_device(0):
    second()
    kernel.enqueue(0, 0, 9, {"value": 9})
thread = threading.Thread(target=first)
thread.start(), thread.join()
assert not int(driver.checked(driver.api().cuCtxGetCurrent()))
"""


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("gcc"), reason="needs gcc, and no real driver")
def test_launches_find_their_card_and_stream_from_any_context(nvrtc, folder, tmp_path):
    (tmp_path / "nothing.cu").write_text(SOURCE)
    source = Path(__file__).with_name("stand_in_driver.c")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, check=True)
    assert run_python(LAUNCHES, FOLDER=str(tmp_path)).splitlines() == [
        "card 1 stream 1 blocks 5 threads 64 shared 32 value 7",
        "card 1 stream 2 blocks 5 threads 64 shared 32 value 7",
        "card 1 stream 3 blocks 6 threads 64 shared 32 value 8",
        "card 0 stream 0 blocks 9 threads 64 shared 32 value 9",
        "card 1 stream 4 blocks 5 threads 64 shared 32 value 7",
    ]
