"""What the two back ends share: the `Params` of problem.cuh, and the macros of epilogue.cuh."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import ACTIVATIONS, Call
from sparsetile.ops.sparse24.cuda.tiling import Shape, Tiling
from sparsetile.ops.sparse24.groups import ceil_div, padded
from sparsetile.runtime import compiler
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address
from sparsetile.runtime.tensor_map import ALIGNMENT

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int8, torch.float8_e4m3fn)
_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}


def unusable(call: Call) -> str | None:
    if not call.x.is_cuda:
        return f"{call.x.device.type} tensors"
    if torch.version.hip:
        return "ROCm"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


class Variant(NamedTuple):
    """What is compiled into a kernel besides its tiling. No size is."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    activation: str = ""
    x_scale: bool = False
    c_dtype: torch.dtype | None = None


def variant_of(call: Call) -> Variant:
    c_dtype = None if call.c is None else call.c.dtype
    return Variant(call.dtype, call.out_dtype, call.activation, call.x_scale is not None, c_dtype)


def shape_of(call: Call, x_down: bool = False) -> Shape:
    fp8 = call.dtype == torch.float8_e4m3fn
    precise = fp8 and not call.fast_accum
    return Shape(call.rows, call.x.shape[0], call.packed.shape[1], call.dtype.itemsize, x_down, precise, fp8)


def build_kernel(file: str, variant: Variant, tiling: Tiling, **macros: int) -> Kernel:
    macros |= {
        "INPUT": _CODES[variant.dtype],
        "OUTPUT": _CODES[variant.out_dtype],
        "ACTIVATION": list(ACTIVATIONS).index(variant.activation),
        "X_SCALE": variant.x_scale,
        "ADD_C": variant.c_dtype is not None,
        "C_TYPE": _CODES[variant.c_dtype or torch.float32],
        "GROUPS": tiling.groups,
        "BANDS": tiling.bands,
        "TILE_TOKENS": tiling.tokens,
        "SHARERS": tiling.sharers,
        "SPLITS": tiling.splits,
    }
    program = compiler.Program(Path(__file__).with_name(file), tuple(macros.items()))
    return Kernel(program, "sparse_product", macros["THREADS"], macros["SHARED_BYTES"])


def has_aligned_lines(matrix: Tensor, along: int) -> bool:
    """Whether the matrix is contiguous along that dimension, in lines that start and end on 16-byte boundaries."""
    strides, size = matrix.stride(), matrix.element_size()
    if strides[along] != 1 or strides[1 - along] < matrix.shape[along]:
        return False
    return not (matrix.data_ptr() | strides[1 - along] * size | matrix.shape[along] * size) % ALIGNMENT


def in_token_lines(x: Tensor) -> Tensor:
    """`x`, or a copy padded with zeros if the kernels cannot read it."""
    if has_aligned_lines(x, 1):
        return x
    (tokens, columns), unit = x.shape, ALIGNMENT // x.element_size()
    # The view gives a single token a proper stride.
    return padded(x, tokens, ceil_div(columns, unit) * unit).view(-1).view(tokens, -1)


def parameters(call: Call, x: Tensor, out: Tensor) -> dict[str, Any]:
    bias, c, x_scale, weight_scale = call.bias, call.c, call.x_scale, call.weight_scale
    row, token = (0, 1) if call.transposed else (1, 0)
    out_strides, c_strides, size = out.stride(), (0, 0) if c is None else c.stride(), x.element_size()
    return {
        "x_map": b"",
        "x": x.data_ptr(),
        "packed": call.packed.data_ptr(),
        "x_scale": address(x_scale),
        "weight_scale": address(weight_scale),
        "bias": address(bias),
        "c": address(c),
        "out": out.data_ptr(),
        "x_stride": x.stride(0) * size,
        "x_scale_stride": 0 if x_scale is None else x_scale.stride(0),
        "weight_scale_stride": 0 if weight_scale is None else weight_scale.stride(0),
        "bias_stride": 0 if bias is None else bias.stride(0),
        "c_row_stride": c_strides[row],
        "c_token_stride": c_strides[token],
        "out_row_stride": out_strides[row],
        "out_token_stride": out_strides[token],
        "rows": call.rows,
        "tokens": x.shape[0],
        "steps": call.packed.shape[1],
        "x_chunks": x.shape[1] * size // ALIGNMENT,
        "bias_type": 0 if bias is None else _CODES[bias.dtype],
        "alpha": call.alpha,
        "beta": call.beta,
    }
