"""How a kernel tells the host of a bad length, index or page, without anyone waiting.

Each kind of fault has one byte of mapped host memory. A kernel that meets the fault stores 1 there, and gives NaN in
the rows that it affects. The next eager call that finds the byte set raises the error.
"""

import ctypes
import os
import threading
from typing import Any

import torch
from torch import Tensor

from sparsetile.runtime import private

_ROOM = 64
_CLEAN = bytes(_ROOM)

_kinds: list["Fault"] = []
_lock = threading.Lock()
_pinned: Tensor | None = None
_notes: Any = ctypes.create_string_buffer(_ROOM)  # It moves to pinned memory when a GPU first needs it.


class Fault:
    """Make one at import for each argument whose values only the GPU sees. `problem` follows the argument's name."""

    def __init__(self, operation: str, argument: str, problem: str) -> None:
        assert len(_kinds) < _ROOM
        self.operation, self.argument, self.problem = operation, argument, problem
        self._at = len(_kinds)
        self._bytes: dict[bool, Tensor] = {}
        _kinds.append(self)

    def flag(self, device: torch.device) -> Tensor:
        """The byte that a kernel on this device sets, as an argument for `Steps.launch`."""
        on_gpu = device.index is not None
        if on_gpu not in self._bytes:
            with torch.inference_mode(False):
                notes = _pin() if on_gpu else torch.frombuffer(_notes, dtype=torch.uint8)
                self._bytes[on_gpu] = notes[self._at : self._at + 1]
        return self._bytes[on_gpu]

    def note(self) -> None:
        """For a back end that reads the values on the host."""
        _notes[self._at] = 1

    def note_if(self, bad: Tensor) -> None:
        """Notes the fault if any entry is true. On a GPU the note is read and written back in the stream's order."""
        if bad.is_cuda:
            flag = self.flag(bad.device)
            flag.copy_(flag.to(bad.device, non_blocking=True) | bad.any(), non_blocking=True)
        elif bad.any():
            self.note()


def _pin() -> Tensor:
    """PyTorch's allocator may pin memory while a CUDA graph is being captured. The driver's own call may not."""
    global _notes, _pinned
    with _lock:
        if _pinned is None:
            _pinned = torch.empty(_ROOM, dtype=torch.uint8, device="cpu", pin_memory=True)
            ctypes.memmove(_pinned.data_ptr(), _notes, _ROOM)
            _notes = (ctypes.c_char * _ROOM).from_address(_pinned.data_ptr())
        return _pinned


def _leave_pinned_memory() -> None:
    """A forked process does not inherit pinned memory, nor is its parent's fault its own."""
    global _notes
    _notes = ctypes.create_string_buffer(_ROOM)
    for kind in _kinds:
        kind._bytes.pop(False, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pinned_memory)


class _Postponing(threading.local):
    depth = 0


_postponing = _Postponing()


class postponed:
    """A context in which no fault is raised. A call that runs several operations raises only before its first."""

    def __enter__(self) -> None:
        if not torch.compiler.is_compiling():
            _postponing.depth += 1

    def __exit__(self, *exception: object) -> None:
        if not torch.compiler.is_compiling():
            _postponing.depth -= 1


def raise_noted() -> None:
    """Raises one error for all the faults that were noted since the last. A backward pass is left to finish."""
    if _notes.raw == _CLEAN or _postponing.depth or private.in_backward_pass():
        return
    with _lock:
        found = [kind for kind, byte in zip(_kinds, _notes.raw, strict=False) if byte]
        for kind in found:
            _notes[kind._at] = 0
    if found:
        causes = "; ".join(f"{kind.operation} was given {kind.argument} {kind.problem}" for kind in found)
        raise ValueError(
            f"in an earlier call, {causes}. The rows that this affects are NaN. "
            "Set SPARSETILE_CHECK=1 to get the error from the call itself"
        )
