"""Compiles CUDA C++ with NVRTC. Needs neither a GPU nor a toolkit."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsetile.runtime import cache

_INCLUDE = Path(__file__).parent / "include"
_OLDEST = (12, 6)
_FLAGS = ("-std=c++17", "--use_fast_math", "--ptxas-options=-v")


class CompileError(RuntimeError):
    """NVRTC rejected a kernel. The message holds its log."""


@dataclass(frozen=True)
class Program:
    """A source file with the values of its macros."""

    path: Path
    defines: tuple[tuple[str, int], ...] = ()


@functools.cache
def unavailable() -> str | None:
    """Why NVRTC cannot be used here and how to mend that, or None."""
    try:
        found = version()
    except ImportError:
        return "cuda-bindings is not installed (pip install cuda-bindings)"
    except Exception as error:  # Each version of cuda-bindings has its own error for a library that it cannot find.
        cause = str(error).partition("\n")[0] or type(error).__name__
        return f"NVRTC did not load; install a CUDA build of PyTorch, which brings it ({cause})"
    if tuple(map(int, found.split("."))) < _OLDEST:
        return f"NVRTC {found} is too old; install a PyTorch build for CUDA {_OLDEST[0]}.{_OLDEST[1]} or later"
    return None


@functools.cache
def version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))


@functools.cache
def sources(path: Path) -> dict[str, str]:
    """The text of a file and of all that it includes, by name. Headers lie beside it or in `include`."""
    texts: dict[str, str] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file.name not in texts:
            texts[file.name] = file.read_text(encoding="utf-8")
            names = re.findall(r'^\s*#\s*include "(.+?)"', texts[file.name], re.MULTILINE)
            waiting += [file.parent / name if (file.parent / name).exists() else _INCLUDE / name for name in names]
    return texts


def _checked(result: tuple[Any, ...]) -> list[Any]:
    error, *values = result
    if error:
        raise CompileError(f"NVRTC failed with {error.name}")
    return values


def _options(program: Program, architecture: str) -> list[str]:
    return [f"-arch={architecture}", *_FLAGS, *(f"-D{name}={int(value)}" for name, value in program.defines)]


def compile_program(program: Program, architecture: str) -> tuple[bytes, str]:
    """The machine code for an architecture such as "sm_90a", and the log, with ptxas's resource report."""
    from cuda.bindings import nvrtc

    headers = {name.encode(): text.encode() for name, text in sources(program.path).items()}
    name = program.path.name.encode()
    source = headers.pop(name)
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), list(headers.values()), list(headers)))
    try:
        options = [option.encode() for option in _options(program, architecture)]
        (error,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        # NVRTC writes into these buffers, and a `bytes` of length 1 would be an object that all of Python shares.
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        _checked(nvrtc.nvrtcGetProgramLog(handle, log))
        text = log.decode(errors="replace").rstrip("\0")
        if error:
            raise CompileError(f"NVRTC {version()} could not compile {program.path.name} for {architecture}:\n{text}")
        binary = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(handle)))
        _checked(nvrtc.nvrtcGetCUBIN(handle, binary))
        return bytes(binary), text
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def machine_code(program: Program, architecture: str) -> bytes:
    """`compile_program` through the disk cache, whose key covers source, headers, flags and compiler."""
    identity = repr((sorted(sources(program.path).items()), _options(program, architecture), version()))
    key = f"{program.path.stem}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    binary = cache.read(key)
    if binary is None:
        binary, _ = compile_program(program, architecture)
        cache.write(key, binary)
    return binary
