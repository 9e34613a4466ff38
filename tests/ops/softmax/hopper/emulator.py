"""Lets the hopper back end take CPU tensors, by compiling its kernels' source with g++ against emulator.h."""

import ctypes
import functools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparsetile.ops.softmax.hopper import plans
from sparsetile.runtime import compiler
from sparsetile.runtime.kernel import KernelLaunch

_REPLACED = ("base.cuh", "element.cuh", "exchange.cuh", "tma.cuh")
# A vector access that a GPU would refuse as misaligned stops the process here too.
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_ENTRY = """
extern "C" void run(u32 blocks, const char* bytes) {{
  Params params;
  __builtin_memcpy(&params, bytes, sizeof params);
  launch({name}, blocks, params);
}}
"""


@functools.cache
def _can_compile():
    if sys.platform != "linux" or not shutil.which("g++"):
        return False
    probe = "float f(unsigned short x) { return __builtin_bit_cast(_Float16, x); }"
    return not subprocess.run(
        ["g++", "-fsyntax-only", "-xc++", "-"], input=probe.encode(), capture_output=True
    ).returncode


@functools.cache
def _library(program, name, folder):
    folder = folder / "-".join([name, *(str(int(value)) for _, value in program.defines)])
    folder.mkdir(parents=True)
    for file, text in compiler.sources(program.path).items():
        entry = _ENTRY.format(name=name) if file == program.path.name else ""
        (folder / file).write_text("" if file in _REPLACED else text + entry)
    defines = [f"-D{macro}={int(value)}" for macro, value in program.defines]
    header = Path(__file__).with_suffix(".h")
    command = ["g++", *_FLAGS, *defines, "-include", header, "-xc++", program.path.name, "-o", "kernel.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "kernel.so"))


def install(monkeypatch, folder):
    if not _can_compile():
        pytest.skip("needs a Hopper GPU, or g++ 12 or later on Linux")

    def interpret(launch, tensors):
        values = launch.arguments(tensors).values()
        packed = launch.layout.struct.pack(*[x.data_ptr() if torch.is_tensor(x) else x for x in values])
        _library(launch.kernel.program, launch.kernel.name, folder).run(launch.blocks, packed)

    monkeypatch.setattr(KernelLaunch, "interpret", interpret)
    monkeypatch.setattr(plans, "driver", SimpleNamespace(off_hopper=lambda tensor: None))
    monkeypatch.setattr(plans, "compiler", SimpleNamespace(unavailable=lambda: None))
