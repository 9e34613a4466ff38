"""The one path from a call to its kernels: describe, plan, run. docs/design/architecture.md explains it.

An operation describes its calls with one named tuple: first the tensors, then the scalars, among them `backend`. That
description gives the operator's schema and the key of the plan cache, so no field can be left out of either. A *spec*
is such a call with a `Form` in place of each tensor, and it is all that a back end sees when it plans.
"""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsetile.runtime import backends, faults, private, registration, tracing
from sparsetile.runtime.checks import checks_values
from sparsetile.runtime.form import ALIGNMENT, Form
from sparsetile.runtime.plan import Plan, Planned
from sparsetile.runtime.registration import Derivative

C = TypeVar("C", bound=tuple[Any, ...])

_PLANS = 1024  # for each operation
_ORDINARY_TENSORS = frozenset((Tensor, torch.nn.Parameter, type(None)))
_ORDINARY_SCALARS = frozenset((int, float, bool, str, torch.dtype, type(None)))

_operations: list["Operation[Any]"] = []


class _Kinds(NamedTuple):
    """What the types of a call's fields say."""

    present: tuple[int, ...]  # the fields that hold a tensor
    ordinary: bool  # no field is a subclass, or anything else that a key cannot stand for
    number: int  # stands for the types in a key, where 1, 1.0 and True are equal


class _Entry(NamedTuple):
    plan: Plan
    scalars: tuple[Any, ...]  # as the checks left them
    record: tracing.Record


class Operation(Generic[C]):
    """Call it with a `description`, or a tuple of its fields. It returns a tuple of tensors.

    Args:
        name: Of the operator in `torch.ops.sparsetile`. Errors, traces and profiles show it without a final "_",
            and without what follows a "__", so that the forms of one function share a name.
        description: The named tuple. A scalar's type may be `Annotated` with a function `(name, value) -> value`,
            which checks it and brings it into the form that back ends expect.
        check: Checks the rest and returns the call, with scalars replaced as need be. It gets a spec in eager code, and
            tensors under torch.compile. It depends on nothing but the call, and accepts its own result.
        backends: By name, fastest first. Each takes a checked spec, and returns a plan or the feature that it lacks.
        results: How many tensors a plan returns. They are new and contiguous.
        shapes: Empty tensors like those, for a call with fake tensors.
        derivative: Without one, the results carry no gradient.
        writes: The fields that the plans write to.
        check_values: Raises if a tensor holds a bad value. It runs on the CPU, and on a GPU with SPARSETILE_CHECK=1.
        flops: What `FlopCounterMode` counts for a call.
        alike: Saves planning for a tensor that grows from call to call. It gets the shape, strides, dtype, device and
            address modulo 16 of each tensor, by field, and returns other shapes and strides for some of them, or None.
            It promises that both sets pass the same checks, and need the same plan but for its `Steps.numbers`.
        substitute: From a checked spec, another for the back ends to plan in its place and the reason, or None.
    """

    def __init__(
        self,
        name: str,
        description: type[C],
        *,
        check: Callable[[C], C],
        backends: Mapping[str, Callable[[C], Plan | str]],
        results: int,
        shapes: Callable[[C], Sequence[Tensor]] = lambda call: (),
        derivative: Derivative | None = None,
        writes: Sequence[str] = (),
        check_values: Callable[[C], None] | None = None,
        flops: Callable[[C], int] | None = None,
        alike: Callable[[dict[int, Any]], dict[int, Any] | None] | None = None,
        substitute: Callable[[C], tuple[C, str | None] | None] | None = None,
    ) -> None:
        self.name = name.partition("__")[0].rstrip("_")
        self.description, self.results, self.derivative = description, results, derivative
        self.subclasses: dict[type, Callable[[C], tuple[Tensor, ...]]] = {}
        """What takes over the checked calls whose first tensor has a given type. Integrations add to it."""

        hints = typing.get_type_hints(description, include_extras=True)
        self.fields = tuple(hints)
        self.tensor_fields = sum(hint in (Tensor, Tensor | None) for hint in hints.values())
        self._option_checks = tuple(
            (at, field, hint.__metadata__[0])
            for at, (field, hint) in enumerate(hints.items())
            if typing.get_origin(hint) is typing.Annotated
        )
        self._check, self._backends, self._check_values, self._alike = check, backends, check_values, alike
        self._substitute = substitute
        self._written = tuple(map(self.fields.index, writes))
        self._kinds: dict[tuple[type, ...], _Kinds] = {}
        self._entry = functools.lru_cache(_PLANS)(self._plan)
        self._operator = registration.Operator(name, self, writes, shapes, flops)
        _operations.append(self)

    def __call__(self, call: Any) -> tuple[Tensor, ...]:
        if is_dynamo_compiling():  # Other tracers use a dispatch mode or a subclass.
            return self._dispatch(call)
        faults.raise_noted()
        types = tuple(map(type, call))
        present, ordinary, number = self._kinds.get(types) or self._learn(types)
        if not ordinary or private.is_watched():
            return self._dispatch(call)
        forms, differentiated = [], False
        try:
            for at in present:
                x = call[at]
                if x.is_neg() or private.is_zero_tensor(x) or x.is_meta:
                    break
                forms.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT))
                differentiated = differentiated or x.requires_grad
        except RuntimeError:  # Sparse, nested and batched tensors have no shape, no strides or no memory.
            pass
        if len(forms) < len(present):
            return self._dispatch(call)
        entry = self._entry(number, present, call[self.tensor_fields :], *forms)
        if not (differentiated and torch.is_grad_enabled()):
            return self._run(entry, call)
        if self.derivative is None:
            with torch.no_grad():
                return self._run(entry, call)
        checked = self._with_scalars(call, entry)
        return self._operator.record(functools.partial(self._run, entry), checked)

    def checked(self, call: Any) -> C:
        """The call as the back ends get it. It raises what the operation would, apart from bad values in tensors."""
        fields = list(call)
        for at, name, check in self._option_checks:
            fields[at] = check(name, fields[at])
        return self._check(self.description(*fields))

    def run_operator(self, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """For the dispatcher, which has dealt with subclasses, lazy tensors and gradients."""
        types = tuple(map(type, call))
        present, _, number = self._kinds.get(types) or self._learn(types)
        tensors = [call[at] for at in present]
        forms = [
            (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT if x.is_cuda or x.is_cpu else 0)
            for x in tensors
        ]
        return self._run(self._entry(number, present, call[self.tensor_fields :], *forms), call)

    def _dispatch(self, call: Any) -> tuple[Tensor, ...]:
        """A traced call builds no key: a symbolic size cannot be hashed, and a lookup would recompile for each size."""
        call = self.checked(call)
        kind = type(call[0])
        if kind in self.subclasses:
            return self.subclasses[kind](call)
        return self._operator.call(call)

    def _learn(self, types: tuple[type, ...]) -> _Kinds:
        tensors, scalars = types[: self.tensor_fields], types[self.tensor_fields :]
        present = tuple(at for at, kind in enumerate(tensors) if kind is not type(None))
        ordinary = _ORDINARY_TENSORS.issuperset(tensors) and _ORDINARY_SCALARS.issuperset(scalars)
        return self._kinds.setdefault(types, _Kinds(present, ordinary, id(types)))

    def _plan(self, number: int, present: tuple[int, ...], scalars: tuple[Any, ...], *forms: Any) -> _Entry:
        by_field = dict(zip(present, forms, strict=True))
        if self._alike is not None and (changes := self._alike(by_field)):
            try:
                plan, checked, record = self._entry(number, present, scalars, *(by_field | changes).values())
                if type(plan) is Planned and plan.sizers:
                    return _Entry(plan.resized(by_field), checked, record)
            except (TypeError, ValueError):
                pass  # The error should name the call's own sizes.
        fields: list[Any] = [None] * self.tensor_fields
        for at, form in by_field.items():
            fields[at] = Form(at, *form)
        spec: Any = self.checked((*fields, *scalars))
        planned, why = (self._substitute and self._substitute(spec)) or (spec, None)
        backend, plan, reason = backends.choose(self.name, self._backends, planned, spec.backend)
        reason = f"{why}; {reason}" if why and reason else why or reason
        record = tracing.Record(self.name, backend, getattr(planned, "precision", None), reason, ())
        return _Entry(plan, spec[self.tensor_fields :], record)

    def _with_scalars(self, call: Any, entry: _Entry) -> C:
        return tuple.__new__(self.description, call[: self.tensor_fields] + entry.scalars)

    def _run(self, entry: _Entry, call: Any) -> tuple[Tensor, ...]:
        if self._check_values is not None and checks_values(call[0]):
            self._check_values(self._with_scalars(call, entry))
        if self._written:
            private.increment_versions([call[at] for at in self._written])
        if tracing.this_thread.traces or private.is_profiling():
            shapes = [tuple(x.shape) for x in call[: self.tensor_fields] if x is not None]
            tracing.record(entry.record._replace(shapes=tuple(shapes[:2])))
            with private.profiler_range(f"sparsetile::{self.name} ({entry.record.backend})"):
                return entry.plan(call)
        return entry.plan(call)


def forget_plans() -> None:
    """For when something outside a spec has changed what is best, as tuning does."""
    for operation in _operations:
        operation._entry.cache_clear()
