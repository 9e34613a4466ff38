"""Packs a kernel's arguments. A kernel takes one `struct Params`, whose declaration is the only copy of the layout."""

import functools
import operator
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparsetile.runtime.compiler import sources

# A field's type -> its `struct` code and its alignment.
_TYPES = {
    "TensorMap": ("128s", 64),
    "int": ("i", 4),
    "u32": ("I", 4),
    "float": ("f", 4),
    "i64": ("q", 8),
    "u64": ("Q", 8),
    "longlong3": ("24s", 8),
}
_POINTER = ("Q", 8)


def _fields(declaration: str) -> Iterator[tuple[str, str, int]]:
    """The name, `struct` code and alignment of each field that one declaration makes."""
    bare = re.sub(r"\bconst\b|\b__restrict__\b", "", declaration)
    found = re.fullmatch(r"\s*([\w\s]*?\w)\b((?:[\s*]*\w+\s*,)*[\s*]*\w+)\s*", bare)
    for field in found[2].split(",") if found else [""]:
        kind = _POINTER if "*" in field else _TYPES.get(found[1] if found else "")
        if kind is None:
            raise ValueError(
                f"struct Params may hold only pointers and {', '.join(_TYPES)}, and no arrays; "
                f"got `{declaration.strip()}`"
            )
        yield field.replace("*", "").strip(), *kind


class ParameterLayout:
    """Reads declarations such as `const int* a;` and `float b, c;`. Fields are pointers or have a type in `_TYPES`."""

    def __init__(self, source: str) -> None:
        found = re.search(r"struct Params \{(.*?)\};", re.sub(r"//.*|/\*(?s:.*?)\*/", "", source), re.DOTALL)
        if found is None:
            raise ValueError("the kernel's source declares no struct Params")
        codes, widest = "<", 1
        self.zeros: dict[str, Any] = {}  # a value for every field
        for declaration in found[1].split(";")[:-1]:
            for name, code, alignment in _fields(declaration):
                codes += "x" * (-struct.calcsize(codes) % alignment) + code
                self.zeros[name] = b"" if code.endswith("s") else 0
                widest = max(widest, alignment)
        self.names = names = tuple(self.zeros)
        self.struct = struct.Struct(codes + "x" * (-struct.calcsize(codes) % widest))
        self.in_order = operator.itemgetter(*names) if len(names) > 1 else lambda values: (values[names[0]],)


@functools.cache
def layout_of(path: Path) -> ParameterLayout:
    return ParameterLayout("\n".join(sources(path).values()))
