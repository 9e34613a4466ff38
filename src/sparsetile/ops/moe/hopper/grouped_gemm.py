"""The layer's grouped GEMM in CUDA C++, for the shapes on which it beats the portable one."""

import functools
from pathlib import Path

import torch

from sparsetile.ops.moe import portable
from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program
from sparsetile.runtime.form import ALIGNMENT
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.numerics import ACTIVATION_CODES
from sparsetile.runtime.plan import Steps
from sparsetile.runtime.tensor_map import TensorMap, TensorMapLayout

FLOAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}

_ROWS, _CHANNELS, _DEPTH = 128, 256, 128  # of a tile and a step, as in grouped_gemm.cu
_THREADS, _SHARED_BYTES = 384, 213 * 1024
_FOLD_STEPS = 4  # docs/design/gemm-kernels.md derives it.
_MOST_INDICES = 2**30  # of tiles, and of the rows of all experts' weights
_FEW_ROWS = 40


@functools.cache
def kernel(out_dtype: torch.dtype, activation: str | None, fold_steps: int) -> Kernel:
    """`fold_steps` is 0 for int8."""
    macros = {
        "FP8": fold_steps > 0,
        "FOLD_STEPS": fold_steps,
        "OUTPUT": FLOAT_CODES[out_dtype],
        "ACTIVATION": ACTIVATION_CODES[activation],
        "SHARED_BYTES": _SHARED_BYTES,
    }
    program = Program(Path(__file__).with_name("grouped_gemm.cu"), tuple(macros.items()))
    return Kernel(program, "sparsetile_grouped_gemm", _THREADS, _SHARED_BYTES)


def fold_steps(inputs: int) -> int:
    """The first run starts from zero, so a sum that consists of little else needs shorter runs."""
    return _FOLD_STEPS if inputs > _FOLD_STEPS * _DEPTH else _FOLD_STEPS // 2


@functools.lru_cache(256)
def _weight_layout(rows: int, inputs: int) -> TensorMapLayout:
    return TensorMapLayout((inputs, rows), (inputs,), (_DEPTH, _CHANNELS // 2), element_bytes=1)


def launch_gemm(steps: Steps, gemm: portable.GroupedGemm) -> None:
    weight, out = gemm.weight, gemm.out
    (experts, channels, inputs), (slots, outputs) = weight.shape, out.shape
    tiles = gemm.most_tiles(_ROWS, _CHANNELS)
    ragged = (weight.data_ptr() | inputs | outputs * out.element_size()) % ALIGNMENT
    if ragged or slots <= _FEW_ROWS * experts or max(tiles, experts * channels) > _MOST_INDICES:
        portable.launch_gemm(steps, gemm)
        return
    weight_map = TensorMap(weight, _weight_layout(experts * channels, inputs))
    steps.launch(
        kernel(out.dtype, gemm.activation, 0 if weight.dtype == torch.int8 else fold_steps(inputs)),
        min(tiles, driver.gpu(out.get_device()).sm_count),
        {**gemm._asdict(), "weight_map": weight_map, "experts": experts, "inputs": inputs, "outputs": outputs},
    )
