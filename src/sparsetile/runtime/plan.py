"""A plan: the allocations and launches of a call, worked out once from its forms and run for any tensors of them.

def plan(spec: Call) -> Plan:
    steps = Steps(spec)
    x = steps.contiguous(spec.x)
    out = steps.empty(x.shape, x.dtype)
    steps.launch(_DOUBLE, blocks, {"x": x, "out": out, "count": x.numel()})
    return steps.returning(out)
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from sparsetile.runtime import driver, private
from sparsetile.runtime.form import Form, Number, contiguous_strides

Plan = Callable[[Any], tuple[Tensor, ...]]
"""Takes a call, reads only its tensors, and returns the results. It holds no tensor, address or stream of any call."""

Binder = Callable[[int, tuple[int, ...]], driver.Enqueue]


_LARGEST_SHARED = 2**20  # bytes. Larger workspaces take the GPU longer to use than the host takes to allocate them.
_SHARED_ALIGNMENT = 512  # as PyTorch's allocator has it


class Launch(Protocol):
    """A kernel with its grid and its arguments, in which forms stand for tensors."""

    @property
    def forms(self) -> Sequence[Form]: ...

    @property
    def interpreted(self) -> bool: ...

    def binder(self, device: int, places: Sequence[int]) -> Binder:
        """Loads the kernel. The result takes a stream, and a tuple that has each form's value at its place."""

    def interpret(self, tensors: Sequence[Any]) -> None:
        """Runs it without a GPU."""


def value_of(form: Form, tensors: Sequence[Any]) -> Any:
    """What a form stands for in a run."""
    return tensors[-2][form.slot] if type(form) is Number else tensors[form.slot]


class Launchable(Protocol):
    def planned(self, blocks: int, arguments: Any) -> Launch: ...


class Word(int):
    """A number that is known only when a plan runs. It reaches a kernel in the way that an address does."""

    data_ptr = int.__int__


class Steps:
    """Builds a plan. Every `empty` is allocated before anything else runs, and the rest runs in the order given."""

    def __init__(self, spec: Sequence[Any]) -> None:
        self.device: torch.device = spec[0].device
        self._fields = self._count = len(spec)
        self._allocations: list[tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._steps: list[Callable[[list[Any]], None]] = []
        self._launches: list[Launch] = []
        self._groups: list[_Launches] = []
        self._as_tensors: set[int] = set()  # the slots that need a tensor, where a launch needs only an address
        self._numbers: tuple[int, ...] = ()
        self._sizers: list[Any] = []

    def _new(self, shape: Sequence[int], dtype: torch.dtype) -> Form:
        shape = tuple(shape)
        self._count += 1
        return Form(self._count - 1, shape, contiguous_strides(shape), dtype, self.device)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Form:
        form = self._new(shape, dtype)
        self._allocations.append((form.slot, form.shape, form.stride(), dtype))
        return form

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Form:
        form = self.empty(shape, dtype)
        self.do(lambda tensor: tensor.fill_(value), form)
        return form

    def copy(self, form: Tensor) -> Form:
        """A contiguous and aligned one."""
        copy = self.empty(form.shape, form.dtype)
        self.do(Tensor.copy_, copy, form)
        return copy

    def contiguous(self, form: Any) -> Any:
        """The form itself if it is contiguous or None, and else a copy."""
        return form if form is None or form.is_contiguous() else self.copy(form)

    def do(self, function: Callable[..., Any], *forms: Any) -> None:
        """Calls `function` with the forms' tensors. These are the tensors as they were given or made, not `seen_as`."""
        indices = [form.slot for form in forms]
        self._as_tensors.update(indices)
        self._add(lambda tensors: function(*[tensors[index] for index in indices]))

    def make(self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Any], *forms: Any) -> Form:
        """`do` for a function that returns a new contiguous tensor of this shape and dtype."""
        made, indices = self._new(shape, dtype), [form.slot for form in forms]
        self._as_tensors.update(indices)

        def step(tensors: list[Any]) -> None:
            tensors[made.slot] = function(*[tensors[index] for index in indices])

        self._add(step)
        return made

    def for_stream(self, function: Callable[[tuple[int, int]], Sequence[Tensor | Word]], count: int) -> list[Form]:
        """Pointers or numbers that depend on the context and the stream that the run's kernels go to."""
        made = [self._new((), torch.int64) for _ in range(count)]
        slots = slice(made[0].slot, self._count)

        def step(tensors: list[Any]) -> None:
            tensors[slots] = function(tensors[-1])

        self._add(step)
        return made

    def numbers(self, function: Callable[..., tuple[int, ...]], *forms: Any) -> tuple[Number, ...]:
        """Integer arguments that `function` works out from a tuple for each form, of its shape and its strides.

        A plan that uses these forms' lengths and strides in no other way can be resized: see `Operation`'s `alike`.
        """
        first, found = len(self._numbers), function(*[(form.shape, form.stride()) for form in forms])
        self._numbers += found
        self._sizers.append((function, [form.slot for form in forms]))
        dtype = torch.int32 if all(-(2**31) <= value < 2**31 for value in found) else torch.int64
        return tuple(Number(first + index, (), (), dtype, self.device) for index in range(len(found)))

    def launch(self, kernel: Launchable, blocks: int, arguments: Any) -> None:
        """`arguments` is a mapping for a CUDA kernel's `Params`, and a tuple for a Triton kernel."""
        if not blocks:
            return
        launch = kernel.planned(blocks, arguments)
        if launch.interpreted or self.device.index is None:
            self._as_tensors.update(form.slot for form in launch.forms)
            self._add(launch.interpret)
        else:
            self._launches.append(launch)

    def returning(self, *results: Any) -> "Planned":
        self._group_launches()
        self._as_tensors.update(form.slot for form in results)
        self._share_workspace()
        spare = (*(None,) * (self._count - self._fields), self._numbers, (0, 0))
        context = 0 if self.device.index is None else driver.primary_context(self.device.index)
        pick = picker([form.slot for form in results])
        return Planned(self.device.index, context, spare, self._allocations, self._steps, pick, self._sizers)

    def _share_workspace(self) -> None:
        """Makes one allocation of the small ones that only kernels see."""
        sizes = {slot: math.prod(shape) * dtype.itemsize for slot, shape, _, dtype in self._allocations}
        small = [slot for slot, size in sizes.items() if 0 < size <= _LARGEST_SHARED and slot not in self._as_tensors]
        if len(small) < 2 or not self._groups:
            return
        *starts, total = itertools.accumulate([sizes[at] + -sizes[at] % _SHARED_ALIGNMENT for at in small], initial=0)
        self._allocations = [allocation for allocation in self._allocations if allocation[0] not in small]
        workspace = self.empty((total,), torch.uint8)
        for group in self._groups:
            group.share(workspace.slot, dict(zip(small, starts, strict=True)))

    def _add(self, step: Callable[[list[Any]], Any]) -> None:
        self._group_launches()
        self._steps.append(step)

    def _group_launches(self) -> None:
        if self._launches:
            self._groups.append(_Launches(self.device.index, self._launches))
            self._steps.append(self._groups[-1].run)
            self._launches = []


class _Launches:
    """Launches that follow one another."""

    __slots__ = ("binders", "device", "indices", "launches", "offsets")

    def __init__(self, device: int, launches: list[Launch]) -> None:
        self.device, self.launches = device, launches
        self.indices = tuple({form.slot for launch in launches for form in launch.forms if type(form) is not Number})
        self.offsets: dict[int, int] = {}
        self.binders: list[Binder] = []

    def share(self, workspace: int, offsets: dict[int, int]) -> None:
        """Some slots lie at these offsets in another, which becomes the first of `indices`."""
        self.indices, self.offsets = (workspace, *[at for at in self.indices if at not in offsets]), offsets

    def run(self, tensors: list[Any]) -> None:
        for enqueue in _bind(self, tensors[-1][1], *[tensors[at].data_ptr() for at in self.indices], *tensors[-2]):
            if code := enqueue():
                driver.failed(code)

    def place(self, form: Form) -> int:
        """Among the addresses in the workspace, then those of `indices`, and then the numbers."""
        slots = (*self.offsets, *self.indices)
        return len(slots) + form.slot if type(form) is Number else slots.index(form.slot)


@functools.lru_cache(4096)
def _bind(group: _Launches, stream: int, *values: int) -> list[driver.Enqueue]:
    """PyTorch's allocator hands out the same addresses again and again, so most runs find their arguments packed."""
    if not group.binders:
        group.binders = [launch.binder(group.device, list(map(group.place, launch.forms))) for launch in group.launches]
    if group.offsets:
        values = (*[values[0] + offset for offset in group.offsets.values()], *values)
    return [bind(stream, values) for bind in group.binders]


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but it always gives a tuple."""
    if len(indices) == 1:
        (index,) = indices
        return lambda tensors: (tensors[index],)
    return operator.itemgetter(*indices) if indices else lambda tensors: ()


class Planned:
    """The plan that `Steps` builds. A run's tensors are the call's fields and then `spare`, which ends with
    the plan's numbers and a place for the run's context and stream."""

    __slots__ = ("_allocations", "_context", "_device", "_results", "_spare", "_steps", "sizers")

    def __init__(
        self,
        device: int,
        context: int,
        spare: tuple[Any, ...],
        allocations: list[Any],
        steps: list[Any],
        results: Callable[[list[Any]], tuple[Tensor, ...]],
        sizers: list[Any],
    ) -> None:
        self._device, self._context, self._spare = device, context, spare
        self._allocations, self._steps, self._results, self.sizers = allocations, steps, results, sizers

    def resized(self, forms: Mapping[int, tuple[Any, ...]]) -> "Planned":
        """With `Steps.numbers` worked out anew. Each field's form starts with its shape and strides."""
        numbers: tuple[int, ...] = ()
        for function, indices in self.sizers:
            numbers += function(*[forms[index] for index in indices])
        spare = (*self._spare[:-2], numbers, (0, 0))
        return Planned(self._device, self._context, spare, self._allocations, self._steps, self._results, self.sizers)

    def __call__(self, call: Sequence[Any]) -> tuple[Tensor, ...]:
        tensors = [*call, *self._spare]
        if self._context:
            context = driver.current_context()
            if context != self._context or private.current_device() != self._device:
                if not driver.is_ready(self._device):
                    with driver.on_device(self._device):
                        return self(call)
                context = driver.current_context()
            tensors[-1] = context, private.current_stream(self._device)
            empty = private.empty_on_gpu
            for index, shape, strides, dtype in self._allocations:
                tensors[index] = empty(shape, strides, dtype)
        else:
            for index, shape, _, dtype in self._allocations:
                tensors[index] = tensors[0].new_empty(shape, dtype=dtype)
        for step in self._steps:
            step(tensors)
        return self._results(tensors)


def eagerly(function: Callable[[Any], Any], spec: Any) -> Plan:
    """The plan of a back end in PyTorch. `function` gets the checked call, and returns a tensor, a tuple or None."""
    scalars = [(at, value) for at, value in enumerate(spec) if value is not None and not isinstance(value, Form)]
    absent = [at for at, value in enumerate(spec) if value is None]
    make = spec._make

    def run(call: Sequence[Any]) -> tuple[Tensor, ...]:
        fields = list(call)
        for at, value in scalars:
            fields[at] = value
        for at in absent:
            fields[at] = None
        results = function(make(fields))
        return () if results is None else (results,) if isinstance(results, Tensor) else tuple(results)

    return run
