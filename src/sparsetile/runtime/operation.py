"""The one path from a call to its kernels: describe, plan, run. docs/design/architecture.md explains it.

An operation describes its calls with one named tuple: first the tensors, then the scalars, among them `backend`. That
description gives the operator's schema and the key of the plan cache, so no field can be left out of either. A *spec*
is such a call with a `Form` in place of each tensor, and it is all that a back end sees when it plans.
"""

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from sparsetile.runtime import backends, private, registration, tracing
from sparsetile.runtime.checks import checks_values
from sparsetile.runtime.faults import raise_noted
from sparsetile.runtime.form import ALIGNMENT, Form
from sparsetile.runtime.plan import Plan, Planned, picker
from sparsetile.runtime.private import is_profiling, is_watched
from sparsetile.runtime.registration import Derivative
from sparsetile.runtime.tracing import this_thread

C = TypeVar("C", bound=tuple[Any, ...])

_PLANS = 1024  # for each operation
_RECENT = 4  # sets of forms, for each set of scalars
_ORDINARY_TENSORS = frozenset((Tensor, torch.nn.Parameter, type(None)))
_ORDINARY_SCALARS = frozenset((int, float, bool, str, torch.dtype, type(None)))

_operations: list["Operation[Any]"] = []


class _Kinds(NamedTuple):
    """What the types of a call's fields say."""

    present: tuple[int, ...]  # the fields that hold a tensor
    tensors: Callable[[Any], tuple[Any, ...]]  # picks those from a call
    ordinary: bool  # no field is a subclass, or anything else that a key cannot stand for
    number: int  # stands for the types in a key, where 1, 1.0 and True are equal


@dataclass(slots=True)
class _Entry:
    plan: Plan
    scalars: tuple[Any, ...]  # as the checks left them
    record: tracing.Record
    used: bool = False
    kept: Any = None  # what `SaveAll.keep` gave


_Recognized = tuple[Callable[..., bool], _Entry, bool]
"""A test for aligned tensors like those of an earlier call, that call's entry, and whether one requires a gradient."""

Family = tuple[list[_Recognized], Callable[[Any], tuple[Any, ...]], tuple[Any, ...]]
"""The calls that have the same scalars and their tensors in the same fields: the recent ones among them, a function
that makes one from its tensors followed by some other values, and those values."""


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
        self._recent: Any = functools.lru_cache(_PLANS)(lambda number, scalars: [])
        self._operator = registration.Operator(name, self, writes, shapes, flops)
        _operations.append(self)

    def __call__(self, call: Any, wanted: int | None = None) -> tuple[Tensor, ...]:
        """A caller that reads only the first `wanted` results may say so, and saves autograd the work for the rest."""
        if is_dynamo_compiling():  # Other tracers use a dispatch mode or a subclass.
            return self._dispatch(call)
        raise_noted()
        types = tuple(map(type, call))
        present, pick, ordinary, number = self._kinds.get(types) or self._learn(types)
        if not ordinary or is_watched():
            return self._dispatch(call)
        tensors, scalars = pick(call), call[self.tensor_fields :]
        recent = self._recent(number, scalars)
        if recent and (known := _recognize(recent, tensors)):
            _, entry, differentiated = known
        else:
            forms, differentiated = _forms(tensors)
            if len(forms) < len(tensors):
                return self._dispatch(call)
            entry = self._entry(number, present, scalars, *forms)
            if not entry.used:  # A tensor may be growing, and then no test would pass again.
                entry.used = True
                recent.clear()
            elif not any(form[-1] for form in forms):
                recent[:] = (private.likeness(tensors), entry, differentiated), *recent[: _RECENT - 1]
        if not (differentiated and is_grad_enabled()):
            return self._run(entry, call)
        if self.derivative is None:
            with torch.no_grad():
                return self._run(entry, call)
        return self._operator.record(*self._operator.pick_inputs(call), (entry, call, tensors, wanted))

    def family(self, call: Any) -> Family | None:
        """For `repeat`, in eager code. A call with a subclass or a symbolic size has none."""
        types = tuple(map(type, call))
        present, _, ordinary, number = self._kinds.get(types) or self._learn(types)
        if not ordinary:
            return None
        scalars = call[self.tensor_fields :]
        places = [present.index(at) if at in present else len(present) for at in range(self.tensor_fields)]
        return self._recent(number, scalars), picker([*places, *range(-len(scalars), 0)]), (None, *scalars)

    def repeat(self, family: Family, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """For a backward pass: runs the family's call with these tensors in the fields that it has tensors in.

        It returns None unless the call is like a recent one and nothing follows it. The caller must then describe it.
        """
        if is_grad_enabled() or is_watched() or not _ORDINARY_TENSORS.issuperset(map(type, tensors)):
            return None
        recent, arrange, others = family
        known = _recognize(recent, tensors)
        return None if known is None else self._run(known[1], arrange(tensors + others))

    def checked(self, call: Any) -> C:
        """The call as the back ends get it. It raises what the operation would, apart from bad values in tensors."""
        fields = list(call)
        for at, name, check in self._option_checks:
            fields[at] = check(name, fields[at])
        return self._check(self.description(*fields))

    def run_operator(self, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """For the dispatcher, which has dealt with subclasses, lazy tensors and gradients."""
        types = tuple(map(type, call))
        present, pick, _, number = self._kinds.get(types) or self._learn(types)
        forms = [
            (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT if x.is_cuda or x.is_cpu else 0)
            for x in pick(call)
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
        return self._kinds.setdefault(types, _Kinds(present, picker(present), ordinary, id(types)))

    def _plan(self, number: int, present: tuple[int, ...], scalars: tuple[Any, ...], *forms: Any) -> _Entry:
        by_field = dict(zip(present, forms, strict=True))
        if self._alike is not None and (changes := self._alike(by_field)):
            try:
                like = self._entry(number, present, scalars, *(by_field | changes).values())
                if type(like.plan) is Planned and like.plan.sizers:
                    return _Entry(like.plan.resized(by_field), like.scalars, like.record)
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
        if this_thread.traces or is_profiling():
            shapes = [tuple(x.shape) for x in call[: self.tensor_fields] if x is not None]
            tracing.record(entry.record._replace(shapes=tuple(shapes[:2])))
            with private.profiler_range(f"sparsetile::{self.name} ({entry.record.backend})"):
                return entry.plan(call)
        return entry.plan(call)


def _recognize(recent: list[_Recognized], tensors: tuple[Tensor, ...]) -> _Recognized | None:
    """It takes a third of the time of a key."""
    try:
        for x in tensors:
            if x.data_ptr() % ALIGNMENT or x.is_nested:
                return None
    except RuntimeError:
        return None
    for known in recent:
        if known[0](*tensors):
            return known
    return None


def _forms(tensors: tuple[Tensor, ...]) -> tuple[list[Any], bool]:
    """The tensors' parts of a key, up to the first that needs the dispatcher, and whether one requires a gradient."""
    forms, differentiated = [], False
    try:
        for x in tensors:
            if x.is_neg() or private.is_zero_tensor(x) or x.is_meta:
                break
            forms.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT))
            differentiated = differentiated or x.requires_grad
    except RuntimeError:  # Sparse, nested and batched tensors have no shape, no strides or no memory.
        pass
    return forms, differentiated


def forget_plans() -> None:
    """For when something outside a spec has changed what is best, as tuning does."""
    for operation in _operations:
        operation._entry.cache_clear()
        operation._recent.cache_clear()
