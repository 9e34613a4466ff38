"""The part of a plan that both CUDA back ends share: readable operands, the quantizer, and problem.cuh's `Params`."""

import functools
import itertools
import math
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetile.ops.sparse24 import torch as torch_backend
from sparsetile.ops.sparse24.call import Call
from sparsetile.ops.sparse24.cuda.tiling import FEW_TOKENS, Shape, Tiling
from sparsetile.ops.sparse24.groups import ceil_div, padded
from sparsetile.runtime import compiler
from sparsetile.runtime.backends import OtherDevice
from sparsetile.runtime.form import ALIGNMENT
from sparsetile.runtime.kernel import Kernel
from sparsetile.runtime.numerics import ACTIVATION_CODES
from sparsetile.runtime.plan import Plan, Steps

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int8, torch.float8_e4m3fn)
_TYPE_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
_ROW_THREADS = 256  # of the quantizer and the widener
_WIDENED_RUN = 32  # columns


def unusable(spec: Call) -> str | None:
    if not spec.x.is_cuda:
        return OtherDevice(f"{spec.x.device.type} tensors")
    if torch.version.hip:
        return OtherDevice("ROCm")
    problem = compiler.unavailable()
    return problem and f"this installation: {problem}"


class Store(IntEnum):
    """`Store` in epilogue.cuh."""

    DIRECT = 0
    TOKEN_LINES = 1
    ROW_LINES = 2


class Variant(NamedTuple):
    """What is compiled into a kernel besides its tiling. No size is."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    activation: str | None = None
    x_scale: bool = False
    c_dtype: torch.dtype | None = None
    mn_major: bool = False


class Gemm(NamedTuple):
    """What a back end chooses its kernel from. The two forms have a row for each token."""

    variant: Variant
    shape: Shape
    x: Any
    out: Any

    def store(self, tiling: Tiling) -> Store:
        if tiling.tokens <= FEW_TOKENS:
            return Store.DIRECT
        if _has_aligned_lines(self.out, 1):
            return Store.TOKEN_LINES
        return Store.ROW_LINES if _has_aligned_lines(self.out, 0) else Store.DIRECT


def build_kernel(file: str, variant: Variant, tiling: Tiling, **macros: int) -> Kernel:
    macros |= {
        "INPUT": _TYPE_CODES[variant.dtype],
        "OUTPUT": _TYPE_CODES[variant.out_dtype],
        "ACTIVATION": ACTIVATION_CODES[variant.activation],
        "X_SCALE": variant.x_scale,
        "X_MN_MAJOR": variant.mn_major,
        "ADD_C": variant.c_dtype is not None,
        "C_TYPE": _TYPE_CODES[variant.c_dtype or torch.float32],
        "GROUPS": tiling.groups,
        "BANDS": tiling.bands,
        "TILE_TOKENS": tiling.tokens,
        "SPLITS": tiling.splits,
    }
    program = compiler.Program(Path(__file__).with_name(file), tuple(macros.items()))
    return Kernel(program, "sparsetile_sparse24_gemm", macros["THREADS"], macros["SHARED_BYTES"])


@functools.cache
def quantizer(source: torch.dtype, target: torch.dtype, widened: bool = False) -> Kernel:
    macros = {"SOURCE": _TYPE_CODES[source], "TARGET": _TYPE_CODES[target], "WIDENED": widened, "THREADS": _ROW_THREADS}
    program = compiler.Program(Path(__file__).with_name("quantizer.cu"), tuple(macros.items()))
    return Kernel(program, "sparsetile_quantize_rows", _ROW_THREADS)


WIDENER = Kernel(
    compiler.Program(Path(__file__).with_name("widener.cu"), (("THREADS", _ROW_THREADS),)),
    "sparsetile_widen_rows",
    _ROW_THREADS,
)


def _has_aligned_lines(matrix: Tensor, along: int) -> bool:
    """Whether the matrix is contiguous along that dimension, in lines that start and end on 16-byte boundaries."""
    strides, size = matrix.stride(), matrix.element_size()
    if strides[along] != 1 or strides[1 - along] < matrix.shape[along]:
        return False
    return not (matrix.data_ptr() | strides[1 - along] * size | matrix.shape[along] * size) % ALIGNMENT


def _merged_stride(sizes: tuple[int, ...], strides: tuple[int, ...], default: int) -> int | None:
    """The stride of these dimensions as one, or None if they have none. A single element gets the default."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else default


def _by_token(spec: Call, form: Any) -> Any:
    """x, c or the result as a matrix with a row for each token, or None if that would take a copy."""
    shape, strides = tuple(form.shape), form.stride()
    if spec.transposed:
        shape, strides = shape[::-1], strides[::-1]
    stride = _merged_stride(shape[:-1], strides[:-1], default=shape[-1])
    return None if stride is None else form.seen_as((math.prod(shape[:-1]), shape[-1]), (stride, strides[-1]))


def shape_of(spec: Call) -> Shape:
    """An MN-major x of 16 bits is read as it lies. The instructions cannot do that with 8 bits."""
    x, size, fp8 = _by_token(spec, spec.x), spec.dtype.itemsize, spec.dtype == torch.float8_e4m3fn
    mn_major = x is not None and size == 2 and x.stride(1) != 1 and _has_aligned_lines(x, 0)
    tokens = math.prod(spec.token_shape())
    return Shape(spec.rows, tokens, spec.packed.shape[1], size, mn_major, fp8, spec.fast_accum or not fp8)


def _k_major(steps: Steps, spec: Call, tokens: int, unit: int) -> Any:
    """x in aligned lines of one token, in whole units of columns. If it is not, a copy that is padded with zeros."""
    x, transposed, columns = _by_token(spec, spec.x), spec.transposed, spec.columns
    if x is not None and columns % unit == 0 and _has_aligned_lines(x, 1):
        return x
    width = ceil_div(columns, unit) * unit

    def copy(x: Tensor) -> Tensor:
        return padded(x.T if transposed else x.reshape(tokens, columns), tokens, width)  # It always copies.

    return steps.make((tokens, width), spec.x.dtype, copy, spec.x)


def _quantized(steps: Steps, x: Any, dtype: torch.dtype, widens: bool) -> tuple[Any, Any]:
    """The torch back end's `quantize_rows` in one kernel."""
    tokens, columns = x.shape
    q, scales = steps.empty(x.shape, torch.float16 if widens else dtype), steps.empty((tokens,), torch.float32)
    arguments = {"x": x, "q": q, "scales": scales, "x_stride": x.stride(0) * x.element_size(), "octets": columns // 8}
    steps.launch(quantizer(x.dtype, dtype, widens), tokens, arguments)
    return q, scales


def _widened(steps: Steps, x: Any) -> Any:
    widened, tokens, octets = steps.empty(x.shape, torch.float16), x.shape[0], x.shape[1] // 8
    arguments = {"x": x, "widened": widened, "x_stride": x.stride(0), "tokens": tokens, "octets": octets}
    steps.launch(WIDENER, ceil_div(tokens * octets, _ROW_THREADS), arguments)
    return widened


def _scale_arguments(steps: Steps, name: str, scale: Any) -> dict[str, Any]:
    """The kernels read a scale as fp32 values with one stride, which is 0 for a single value."""
    stride = 0 if scale is None else _merged_stride(scale.shape, scale.stride(), default=0)
    if scale is not None and (stride is None or scale.dtype != torch.float32):
        copy = steps.empty(scale.shape, torch.float32)
        steps.do(Tensor.copy_, copy, scale)
        scale, stride = copy, int(scale.numel() > 1)
    return {name: scale, f"{name}_stride": stride}


def plan(spec: Call, choose: Callable[[Gemm], tuple[Kernel, int, Any]], widens: bool = False) -> Plan:
    """`choose` gives the back end's kernel, its number of blocks, and the TMA maps that it uses.

    With `widens`, that kernel takes an fp8 x in fp16, in the order of widening.cuh.
    """
    if not (spec.rows and spec.x.numel()):  # There is nothing to multiply.
        return torch_backend.plan(spec)
    steps, shape, bias, c, out_dtype = Steps(spec), shape_of(spec), spec.bias, spec.added_c(), spec.out_dtype
    assert out_dtype is not None
    packed = steps.copy(spec.packed) if spec.packed.data_ptr() else steps.contiguous(spec.packed)
    unit = _WIDENED_RUN if widens else ALIGNMENT // shape.item_bytes
    x, x_scale = _by_token(spec, spec.x) if shape.mn_major else _k_major(steps, spec, shape.tokens, unit), spec.x_scale
    if spec.quantize:
        x, x_scale = _quantized(steps, x, spec.dtype, widens)
    elif widens:
        x = _widened(steps, x)
    result = steps.empty(spec.out_shape(), out_dtype) if spec.out is None else spec.out
    out, c = _by_token(spec, result), None if c is None else _by_token(spec, c)
    c_dtype, c_strides = (None, (0, 0)) if c is None else (c.dtype, c.stride())
    variant = Variant(spec.dtype, out_dtype, spec.activation, x_scale is not None, c_dtype, shape.mn_major)
    kernel, blocks, maps = choose(Gemm(variant, shape, x, out))
    arguments = {
        "x_map": b"",
        "out_map": b"",
        **maps,
        "x": x,
        "packed": packed,
        "bias": bias,
        "c": c,
        "out": out,
        **_scale_arguments(steps, "x_scale", x_scale),
        **_scale_arguments(steps, "weight_scale", spec.weight_scale),
        "x_stride": x.stride(int(shape.mn_major)) * x.element_size(),
        "bias_stride": 0 if bias is None else bias.stride(0),
        "c_token_stride": c_strides[0],
        "c_row_stride": c_strides[1],
        "out_token_stride": out.stride(0),
        "out_row_stride": out.stride(1),
        "rows": shape.rows,
        "tokens": shape.tokens,
        "columns": x.shape[1],
        "steps": shape.steps,
        "x_chunks": x.shape[1] * x.element_size() // ALIGNMENT,
        "bias_type": 0 if bias is None else _TYPE_CODES[bias.dtype],
        "alpha": spec.alpha,
        "beta": spec.beta,
    }
    steps.launch(kernel, blocks, arguments)
    return steps.returning(result)
