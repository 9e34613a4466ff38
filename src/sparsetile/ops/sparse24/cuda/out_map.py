"""Launches a kernel that stores by TMA. A map of the result follows its `Params`, so other launches pack none."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparsetile.ops.sparse24.cuda.launch import Store
from sparsetile.runtime.compiler import sources
from sparsetile.runtime.kernel import Kernel, KernelLaunch
from sparsetile.runtime.parameters import ParameterLayout
from sparsetile.runtime.tensor_map import TensorMapLayout


@functools.cache
def _with_out_map() -> ParameterLayout:
    """`Arguments` in hopper.cu."""
    problem = Path(__file__).with_name("problem.cuh")
    fields = sources(problem)[problem.name].partition("struct Params {")[2].partition("};")[0]
    return ParameterLayout(f"struct Params {{{fields} TensorMap out_map; }};")


@functools.lru_cache(4096)
def _boxes(lines: int, length: int, stride: int) -> TensorMapLayout:
    return TensorMapLayout((length, lines), (2 * stride,), (64, 64))


class _Launch(KernelLaunch):
    def __init__(self, kernel: Kernel, blocks: int, arguments: Mapping[str, Any]) -> None:
        super().__init__(kernel, blocks, arguments)
        out = arguments["out"]
        outer = int(dict(kernel.program.defines)["STORE"] == Store.ROW_LINES)
        self.layout = _with_out_map()
        self.forms.append(out)
        self._late.append((len(self._values), _boxes(out.shape[outer], out.shape[1 - outer], out.stride(outer))))
        self._values.append(b"")


class KernelWithOutMap(Kernel):
    """Its `out` has 16 bits, a row for each token, and aligned lines."""

    def planned(self, blocks: int, arguments: Mapping[str, Any]) -> KernelLaunch:
        return _Launch(self, blocks, arguments)
