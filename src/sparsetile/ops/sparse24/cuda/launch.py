"""What the two back ends share: the `Params` of problem.cuh, and the macros of the epilogue."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24.call import TENSOR_FIELDS, Call
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling
from sparsetile.ops.sparse24.groups import ceil_div, padded
from sparsetile.runtime import compiler, driver
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.parameters import address, layout_of
from sparsetile.runtime.tensor_map import ALIGNMENT, TensorMapLayout

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int8, torch.float8_e4m3fn)
TYPE_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
_ACTIVATIONS = ("", "relu", "gelu", "gelu_tanh", "silu")  # `Activation` in epilogue.cuh
_POINTERS = Call._fields[:TENSOR_FIELDS]  # `Params` has the same names.


def unusable(call: Call) -> str | None:
    if not call.x.is_cuda:
        return f"{call.x.device.type} tensors"
    if torch.version.hip:
        return "ROCm"
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


class Store(IntEnum):
    """`Store` in staged_store.cuh."""

    DIRECT = 0
    TOKEN_LINES = 1
    ROW_LINES = 2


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


def shape_of(call: Call) -> Shape:
    """A row-major 16-bit right operand is read as it lies. The instructions cannot do that with 8 bits."""
    x, fp8 = call.x, call.dtype == torch.float8_e4m3fn
    x_down = x.stride(1) != 1 and x.element_size() == 2 and has_aligned_lines(x, 0)
    precise = fp8 and not call.fast_accum
    return Shape(call.rows, call.x.shape[0], call.packed.shape[1], call.dtype.itemsize, x_down, precise, fp8)


def build_kernel(file: str, variant: Variant, tiling: Tiling, **macros: int) -> Kernel:
    macros |= {
        "INPUT": TYPE_CODES[variant.dtype],
        "OUTPUT": TYPE_CODES[variant.out_dtype],
        "ACTIVATION": _ACTIVATIONS.index(variant.activation),
        "X_SCALE": variant.x_scale,
        "ADD_C": variant.c_dtype is not None,
        "C_TYPE": TYPE_CODES[variant.c_dtype or torch.float32],
        "GROUPS": tiling.groups,
        "BANDS": tiling.bands,
        "TILE_TOKENS": tiling.tokens,
        "SPLITS": tiling.splits,
    }
    program = compiler.Program(Path(__file__).with_name(file), tuple(macros.items()))
    return Kernel(program, "sparsetile_sparse24_gemm", macros["THREADS"], macros["SHARED_BYTES"])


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


def store_of(call: Call, out: Tensor, tiling: Tiling) -> Store:
    if tiling.tokens > FEW_TOKENS:
        for along in (1, 0):
            if has_aligned_lines(out, along):
                return Store.ROW_LINES if call.transposed == (along == 1) else Store.TOKEN_LINES
    return Store.DIRECT


@dataclass(frozen=True, eq=False, slots=True)
class Launch:
    """A product without its addresses. It serves any tensors of the same strides and alignment."""

    kernel: Kernel
    device: int
    blocks: int
    sizes: dict[str, Any]
    x_map: TensorMapLayout | None = None

    def bind(self, out: int, *addresses: int) -> Callable[[], None]:
        """The addresses after `out` are those of the tensors of `Call`, in order."""
        values = self.sizes | dict(zip(_POINTERS, addresses, strict=True), out=out)
        with driver.on_device(self.device):
            if self.x_map:
                values["x_map"] = self.x_map.at(values["x"])
            return self.kernel.bind(self.device, self.blocks, values)


def sizes_of(call: Call, out: Tensor, shape: Shape) -> dict[str, Any]:
    """Every field of `Params`, with no addresses."""
    x, bias, c, x_scale, weight_scale = call.x, call.bias, call.c, call.x_scale, call.weight_scale
    row, token = (0, 1) if call.transposed else (1, 0)
    out_strides, c_strides, size = out.stride(), (0, 0) if c is None else c.stride(), x.element_size()
    return layout_of(Path(__file__).with_name("problem.cuh")).zeros | {
        "x_stride": x.stride(int(shape.x_down)) * size,
        "x_scale_stride": 0 if x_scale is None else x_scale.stride(0),
        "weight_scale_stride": 0 if weight_scale is None else weight_scale.stride(0),
        "bias_stride": 0 if bias is None else bias.stride(0),
        "c_row_stride": c_strides[row],
        "c_token_stride": c_strides[token],
        "out_row_stride": out_strides[row],
        "out_token_stride": out_strides[token],
        "rows": call.rows,
        "tokens": x.shape[0],
        "columns": x.shape[1],
        "steps": call.packed.shape[1],
        "x_chunks": x.shape[1] * size // ALIGNMENT,
        "bias_type": 0 if bias is None else TYPE_CODES[bias.dtype],
        "alpha": call.alpha,
        "beta": call.beta,
    }


def multiply(prepare: Callable[..., Launch], call: Call, out: Tensor, tiling: Tiling | None = None) -> Launch | None:
    """Runs a back end's product. Returns its launch, unless that needed a copy of x."""
    shape = shape_of(call)
    x = call.x if shape.x_down else in_token_lines(call.x)
    launch = prepare(call._replace(x=x), out, shape, tiling)
    launch.bind(*map(address, (out, x, call.bias, call.c, call.packed, call.x_scale, call.weight_scale)))()
    return launch if x is call.x else None
