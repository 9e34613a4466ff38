"""Loads a CUDA C++ kernel at its first launch, and launches it on PyTorch's current stream.

    _DOUBLE = Kernel(Program(Path(__file__).with_name("double.cu")), "twice", threads=256)
    _DOUBLE.launch(x.get_device(), blocks, {"x": address(x), "count": x.numel()})

The source declares `struct Params { float* x; int count; };` and
`extern "C" __global__ void twice(const __grid_constant__ Params p)`.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from sparsetile.runtime import driver
from sparsetile.runtime.compiler import Program, machine_code
from sparsetile.runtime.parameters import layout_of


class Kernel:
    """Creating one is cheap and touches neither the disk nor the GPU. Any thread may launch it on any card."""

    def __init__(self, program: Program, name: str, threads: int, shared_bytes: int = 0) -> None:
        self.program, self.name, self.threads, self.shared_bytes = program, name, threads, shared_bytes
        self._functions: dict[int, Any] = {}
        self._loading = threading.Lock()

    def launch(self, device: int, blocks: int, values: Mapping[str, Any]) -> None:
        with driver.on_device(device):
            self.enqueue(device, driver.current_stream(device), blocks, values)

    def enqueue(self, device: int, stream: int, blocks: int, values: Mapping[str, Any]) -> None:
        """`launch` for a caller that is already inside `driver.on_device`."""
        function = self._functions.get(device)
        if function is None:
            function = self._load(device)
        parameters = ctypes.c_char_p(self._layout.pack(values))
        driver.checked(
            driver.api().cuLaunchKernel(
                function, blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream, ctypes.addressof(parameters), 0
            )
        )

    def bind(self, device: int, blocks: int, values: Mapping[str, Any]) -> Callable[[], None]:
        """`launch` with its arguments packed once, to be called again and again. Bind inside `driver.on_device`."""
        shape = self._load(device), blocks, 1, 1, self.threads, 1, 1, self.shared_bytes
        enqueue = functools.partial(driver.api().cuLaunchKernel, *shape)
        parameters = ctypes.c_char_p(self._layout.pack(values))

        def launch() -> None:
            with driver.on_device(device):
                driver.checked(enqueue(driver.current_stream(device), ctypes.addressof(parameters), 0))

        return launch

    def resident_clusters(self, device: int, size: int) -> int:
        """How many clusters of the source's `size` run at once. None can span two groups of multiprocessors."""
        cuda = driver.api()
        shape = cuda.CUlaunchConfig()
        shape.gridDimX, shape.gridDimY, shape.gridDimZ = size * driver.card(device).multiprocessors, 1, 1
        shape.blockDimX, shape.blockDimY, shape.blockDimZ = self.threads, 1, 1
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
        shape.sharedMemBytes, shape.attrs, shape.numAttrs = self.shared_bytes, [cluster], 1
        with driver.on_device(device):
            return driver.checked(cuda.cuOccupancyMaxActiveClusters(self._load(device), shape))

    def _load(self, device: int) -> Any:
        with self._loading:
            if device not in self._functions:
                cuda = driver.api()
                self._layout = layout_of(self.program.path)
                binary = machine_code(self.program, driver.card(device).architecture)
                module = driver.checked(cuda.cuModuleLoadData(binary))
                function = driver.checked(cuda.cuModuleGetFunction(module, self.name.encode()))
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.checked(cuda.cuFuncSetAttribute(function, limit, self.shared_bytes))
                self._functions[device] = function
            return self._functions[device]
