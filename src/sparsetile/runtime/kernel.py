"""A CUDA C++ kernel, which is compiled and loaded at its first launch.

    _DOUBLE = Kernel(Program(Path(__file__).with_name("double.cu")), "sparsetile_double", threads=256)
    steps.launch(_DOUBLE, blocks, {"x": x, "count": x.numel()})

The source declares `struct Params { float* x; int count; };` and
`extern "C" __global__ void sparsetile_double(const __grid_constant__ Params p)`. A field takes a number, a form, None
for a null pointer, a `Fault.flag`, or a `TensorMap`. Values for which the struct has no field are ignored, so related
kernels can share one mapping.
"""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program, machine_code
from sparsetile.runtime.form import Form
from sparsetile.runtime.parameters import layout_of
from sparsetile.runtime.plan import Binder, value_of
from sparsetile.runtime.tensor_map import TensorMap


class Kernel:
    """Creating one is cheap and touches neither the disk nor the GPU. Any thread may launch it on any GPU.

    An `early` kernel may start before the one ahead of it ends, and must itself wait for it with `griddepcontrol.wait`.
    Any other may be launched in clusters of `cluster` blocks, if its source leaves their size open.
    """

    def __init__(
        self, program: Program, name: str, threads: int, shared_bytes: int = 0, early: bool = False, cluster: int = 1
    ) -> None:
        self.program, self.name, self.threads, self.shared_bytes = program, name, threads, shared_bytes
        self.early, self.cluster = early, cluster
        self._loaded: dict[int, Any] = {}
        self._loading = threading.Lock()

    def planned(self, blocks: int, arguments: Mapping[str, Any]) -> "KernelLaunch":
        return KernelLaunch(self, blocks, arguments)

    def load(self, device: int) -> Any:
        with self._loading:
            if device not in self._loaded:
                binary = machine_code(self.program, driver.gpu(device).architecture)
                self._loaded[device] = driver.load(device, binary, self.name, self.shared_bytes)
            return self._loaded[device]

    def resident_clusters(self, device: int, size: int) -> int:
        """How many clusters of the source's `size` run at once. None can span two groups of SMs."""
        cuda = driver.api()
        blocks = size * driver.gpu(device).sm_count
        shape = driver.launch_shape(blocks, self.threads, self.shared_bytes, driver.clusters_of(size))
        with driver.on_device(device):
            function = driver.checked(cuda.cuKernelGetFunction(self.load(device)))
            return driver.checked(cuda.cuOccupancyMaxActiveClusters(function, shape))


class KernelLaunch:
    interpreted = False

    def __init__(self, kernel: Kernel, blocks: int, arguments: Mapping[str, Any]) -> None:
        self.kernel, self.blocks, self.layout = kernel, blocks, layout_of(kernel.program.path)
        self._values = values = list(self.layout.in_order(arguments))
        self._late: list[tuple[int, Any]] = []  # the field that each form fills, and its TMA layout if it has one
        self.forms: list[Form] = []
        for at, value in enumerate(values):
            if type(value) is int:
                continue
            if isinstance(value, (Form, TensorMap)):
                form, layout = value if isinstance(value, TensorMap) else (value, None)
                self.forms.append(form)
                self._late.append((at, layout))
            elif value is None or isinstance(value, Tensor):
                values[at] = 0 if value is None else value.data_ptr()

    def binder(self, device: int, places: Sequence[int]) -> Binder:
        kernel, late = self.kernel, list(zip(self._late, places, strict=True))
        cluster = driver.clusters_of(kernel.cluster) if kernel.cluster > 1 else None
        attribute = driver.early_start() if kernel.early else cluster
        prepare = driver.launcher(kernel.load(device), self.blocks, kernel.threads, kernel.shared_bytes, attribute)

        def bind(stream: int, given: tuple[int, ...]) -> driver.Enqueue:
            values = self._values.copy()
            for (at, layout), place in late:
                values[at] = given[place] if layout is None else layout.at(given[place])
            return prepare(stream, ctypes.byref(ctypes.c_char_p(self.layout.struct.pack(*values))), None)

        return bind

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The fields by name, with a run's tensors for the forms, and for a TMA descriptor its tensor and layout."""
        values = self._values.copy()
        for (at, layout), form in zip(self._late, self.forms, strict=True):
            values[at] = value_of(form, tensors) if layout is None else (value_of(form, tensors), layout)
        return dict(zip(self.layout.names, values, strict=True))

    def interpret(self, tensors: Sequence[Any]) -> None:
        raise RuntimeError(f"{self.kernel.name} runs only on a GPU")
