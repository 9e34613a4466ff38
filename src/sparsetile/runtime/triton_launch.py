"""A Triton kernel as a step of a plan.

    steps.launch(TritonKernel(sparsetile_double, warps=4), programs, (x, unspecialized(x.numel()), BLOCK))

The arguments are the kernel's own, with forms for tensors. Triton compiles the kernel, but the cubin is launched
like any other: Triton's own launcher takes several times as long as a whole call may, and needs a C compiler.

Arguments may travel in named tuples, where None switches an option off at compile time. Under Triton 3.6, a tuple that
holds None cannot be returned or compared with None, and a plain 1 in a nested tuple gets lost. The field names `values`
and `type` are reserved.
"""

import ctypes
import functools
import inspect
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from sparsetile.runtime import driver
from sparsetile.runtime.form import ALIGNMENT, Form, Number
from sparsetile.runtime.plan import Binder, value_of
from sparsetile.runtime.triton_support import triton_mode

_CODES = {"i32": "i", "i64": "q", "u64": "Q", "fp32": "f", "u1": "?"}  # Triton's types, as `struct` names them
_STATIC_SHARED_BYTES = 48 * 1024


class Unspecialized(tuple[int, ...]):
    __slots__ = ()


def unspecialized(*sizes: int) -> Unspecialized:
    """Encode sizes for `values_of`, so that their values select no new kernel.

    Triton specialises on integers that are 1 or multiples of 16, and `do_not_specialize` does not reach into tuples.
    An odd negative number is neither.
    """
    return Unspecialized([-2 * size - 1 for size in sizes])


@triton.jit
def values_of(sizes: tl.tuple) -> tl.tuple:
    return [~size >> 1 for size in sizes]


class TritonKernel(NamedTuple):
    function: Any
    warps: int = 4
    stages: int = 1

    @property
    def name(self) -> str:
        return self.function.fn.__name__

    def planned(self, blocks: int, arguments: Sequence[Any]) -> "TritonLaunch":
        return TritonLaunch(self, blocks, arguments)


class _Signature(NamedTuple):
    """How a compiled kernel takes its arguments."""

    passed: list[int]  # the leaves that Triton did not specialise on
    codes: str  # `struct`'s, for those and then for the null pointers that follow them


class _Binary(NamedTuple):
    kernel: Any
    threads: int
    shared_bytes: int
    signature: _Signature


_binaries: dict[tuple[Any, ...], _Binary] = {}


class TritonLaunch:
    """Every grid has one axis, because the other two stop at 65,535."""

    def __init__(self, kernel: TritonKernel, blocks: int, arguments: Sequence[Any]) -> None:
        self.kernel, self.blocks, self._arguments = kernel, blocks, arguments
        self.interpreted = triton_mode() == "interpreted"
        self._leaves: list[Any] = []
        self.forms: list[Form] = []
        self._late: list[int] = []  # the leaf that each form fills
        function = kernel.function.fn
        self._traits: list[Any] = [function, kernel.warps, kernel.stages]  # all that Triton may specialise on
        constants = _constant_positions(function)
        self._traits += [arguments[at] for at in constants]
        self._flatten([argument for at, argument in enumerate(arguments) if at not in constants])

    def _flatten(self, values: Sequence[Any]) -> None:
        leaves, traits = self._leaves, self._traits
        for value in values:
            kind = type(value)
            if value is None:
                traits.append(None)
            elif kind is Unspecialized and min(value, default=0) >= -(2**31):
                leaves += value
                traits.append(len(value))
            elif kind is Form or kind is Number:
                self.forms.append(value)
                self._late.append(len(leaves))
                leaves.append(0)
                traits += kind, value.dtype, value.data_ptr() == 0
            elif kind is float:
                leaves.append(value)
                traits.append(float)
            elif isinstance(value, tuple):
                traits += kind, len(value)
                self._flatten(value)
            elif isinstance(value, int):
                leaves.append(value)
                traits.append((kind, value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63))
            elif isinstance(value, Tensor):
                leaves.append(value.data_ptr())
                traits += value.dtype, leaves[-1] % ALIGNMENT == 0
            else:
                raise TypeError(f"a {kind.__name__} can reach a Triton kernel only as a tl.constexpr")

    def binder(self, device: int, places: Sequence[int]) -> Binder:
        key = device, *self._traits
        binary = _binaries.get(key) or _binaries.setdefault(key, self._load(device))
        prepare = driver.launcher(binary.kernel, self.blocks, binary.threads, binary.shared_bytes)
        (passed, codes), fixed = binary.signature, (*self._leaves, 0)
        sources = {at: len(fixed) + place for at, place in zip(self._late, places, strict=True)}
        nulls = [len(fixed) - 1] * (len(codes) - len(passed))
        pick = operator.itemgetter(*[sources.get(at, at) for at in passed], *nulls)
        layout, size = struct.Struct("6Q" + codes), struct.calcsize(codes)
        room = ctypes.c_uint64 * -(-layout.size // 8)

        def bind(stream: int, given: tuple[int, ...]) -> driver.Enqueue:
            """The last argument of a launch is a list of five words that point to the parameters and to their
            size. Here the size and then the parameters follow that list."""
            memory = room()
            address = ctypes.addressof(memory)
            layout.pack_into(memory, 0, 1, address + 48, 2, address + 40, 0, size, *pick(fixed + given))
            return prepare(stream, None, ctypes.byref(memory))

        return bind

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """By name, with a run's tensors for the forms."""

        def tensor_of(form: Any) -> Any:
            value = value_of(form, tensors)
            return value if type(form) is Number or value.dtype == form.dtype else value.view(form.dtype)

        return dict(zip(self.kernel.function.arg_names, _substitute(self._arguments, tensor_of), strict=True))

    def interpret(self, tensors: Sequence[Any]) -> None:
        self.kernel.function[(self.blocks,)](*self.arguments(tensors).values())

    def compile(self, sm: int) -> tuple[Any, _Signature]:
        """Triton's kernel for a compute capability such as 90, and how it takes its arguments."""
        function, warps, stages = self.kernel
        types, signature = _Types(), {}
        for at, (parameter, argument) in enumerate(zip(function.params, self._arguments, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], types.constants[at,] = "constexpr", argument
            else:
                signature[parameter.name] = types.of(argument, (at,), not parameter.do_not_specialize)
        source = ASTSource(function, signature, types.constants, types.attributes)
        compiled = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_warps": warps, "num_stages": stages})
        return compiled, _signature(compiled, types.leaves)

    def _load(self, device: int) -> _Binary:
        compiled, signature = self.compile(driver.gpu(device).sm)
        about = compiled.metadata
        kernel = _load_cubin(device, compiled.asm["cubin"], about.name, about.shared)
        return _Binary(kernel, 32 * about.num_warps, about.shared, signature)


@functools.cache
def _constant_positions(function: Callable[..., None]) -> tuple[int, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(at for at, parameter in enumerate(parameters) if "constexpr" in str(parameter.annotation))


def _substitute(values: Any, replace: Callable[[Form], Any]) -> Any:
    items = [
        replace(v) if isinstance(v, Form) else _substitute(v, replace) if isinstance(v, tuple) else v for v in values
    ]
    return values._make(items) if hasattr(values, "_make") else tuple(items)


class _Types:
    """Specialises arguments as Triton's own launcher does: on None, on 1, and on multiples of 16."""

    def __init__(self) -> None:
        self.constants: dict[tuple[int, ...], Any] = {}
        self.attributes: dict[tuple[int, ...], Any] = {}
        self.leaves: list[str] = []  # the type of each but None

    def of(self, value: Any, path: tuple[int, ...], specialised: bool = True) -> Any:
        if isinstance(value, tuple):
            kinds = [self.of(item, (*path, at)) for at, item in enumerate(value)]
            return value._make(kinds) if hasattr(value, "_make") else tuple(kinds)
        if value is None or (specialised and type(value) is int and value == 1):
            kind, self.constants[path] = "constexpr", value
        elif type(value) is Number:
            kind = f"i{8 * value.dtype.itemsize}"
        elif isinstance(value, (bool, float)):
            kind = "u1" if isinstance(value, bool) else "fp32"
        else:
            kind = mangle_type(value)
            if specialised and (value if isinstance(value, int) else value.data_ptr()) % ALIGNMENT == 0:
                self.attributes[path] = [["tt.divisibility", ALIGNMENT]]
        if value is not None:
            self.leaves.append(kind)
        return kind


def _signature(compiled: Any, kinds: list[str]) -> _Signature:
    """Triton drops the leaves that it specialised on, and adds pointers to scratch memory, which none here uses."""
    passed = [at for at, kind in enumerate(kinds) if kind != "constexpr"]
    codes = ["Q" if kinds[at].startswith("*") else _CODES[kinds[at]] for at in passed]
    if "ptx" in compiled.asm:
        header = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header[1] if header else "")]
    else:  # With TRITON_STORE_BINARY_ONLY, only the driver can check the size of the arguments.
        sizes = list(map(struct.calcsize, [*codes, "Q", "Q"]))
    codes += "Q" * (len(sizes) - len(codes))
    about = compiled.metadata
    if sizes != list(map(struct.calcsize, codes)) or about.global_scratch_size or about.profile_scratch_size:
        raise RuntimeError(f"Triton {triton.__version__} passes the arguments of {about.name} in an unknown way")
    return _Signature(passed, "".join(codes))


@functools.cache
def _load_cubin(device: int, cubin: bytes, name: str, shared_bytes: int) -> Any:
    kernel = driver.load(device, cubin, name, shared_bytes)
    if shared_bytes > _STATIC_SHARED_BYTES:  # Triton's kernels are tuned under this preference.
        cuda = driver.api()
        driver.checked(
            cuda.cuKernelSetCacheConfig(kernel, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED, driver.handle(device))
        )
    return kernel
