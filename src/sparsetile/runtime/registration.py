"""An operation as PyTorch sees it: an operator in `torch.ops.sparsetile`, its derivative, and its rule for `vmap`."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsetile.runtime import private
from sparsetile.runtime.checks import is_eager_transform, needs_gradient
from sparsetile.runtime.imports import when_imported
from sparsetile.runtime.plan import picker

_library = torch.library.Library("sparsetile", "FRAGMENT")

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


@dataclass(frozen=True)
class SaveAll:
    """A `Derivative.save` for the tensors that a call has, in the order of their fields, and then its results."""

    keep: Callable[[Any], Any]
    """From the checked call: anything else that backward needs. Eager calls with one plan share one result."""

    def __call__(self, call: Any, *results: Tensor) -> tuple[Sequence[Tensor | None], Any]:
        return (*[x for x in call if isinstance(x, Tensor)], *results), self.keep(call)


class Derivative(NamedTuple):
    """How gradients flow back through an operation. One formula serves eager code, compilers and `torch.func`."""

    inputs: tuple[str, ...]
    """The fields that receive a gradient."""

    save: Callable[..., tuple[Sequence[Tensor | None], Any]]
    """From the checked call and then each result: the tensors that backward needs, and anything else that it needs."""

    differentiate: Callable[..., Sequence[Tensor | None]]
    """From those two, a flag for each input that needs its gradient, and then each result's gradient: a gradient or
    None for each input. Where an operation has several results, all but one of their gradients may be None.
    Those of results that the caller did not want are left out."""


def no_derivative(message: str, *inputs: str) -> Derivative:
    """A backward pass through these inputs raises, where it would otherwise lose their gradients."""

    def refuse(*arguments: Any) -> NoReturn:
        raise RuntimeError(message)

    return Derivative(inputs, lambda *arguments: ((), None), refuse)


def _schema(name: str, description: Any, writes: Sequence[str], results: int) -> str:
    arguments = []
    for field, hint in typing.get_type_hints(description).items():
        optional = type(None) in typing.get_args(hint)
        kind = _SCHEMA_TYPES[typing.get_args(hint)[0] if optional else hint]
        written = f"(a{writes.index(field)}!)" if field in writes else ""
        arguments.append(f"{kind}{written}{'?' * optional} {field}")
    return f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})"


def _as_returned(results: Sequence[Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return () if returned is None else (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad or (private.is_transformed() and x.is_floating_point())


class Operator:
    def __init__(
        self,
        name: str,
        operation: Any,
        writes: Sequence[str],
        shapes: Callable[[Any], Sequence[Tensor]],
        flops: Callable[[Any], int] | None,
    ) -> None:
        description = operation.description
        derivative: Any = operation.derivative
        assert derivative is None or not writes, "PyTorch cannot differentiate an operator that writes to its inputs"
        self._name, self._description, self._derivative = operation.name, description, derivative
        self._tensor_fields, self._shapes = operation.tensor_fields, shapes
        self._inputs = tuple(map(operation.fields.index, derivative.inputs)) if derivative else ()
        self.pick_inputs = picker(self._inputs)

        _library.define(_schema(name, description, writes, operation.results), tags=(torch.Tag.pt2_compliant_tag,))
        # After a graph break, torch.compile would otherwise go on to trace the planning and the launches.
        run = private.never_compiled(lambda *fields: _as_returned(operation.run_operator(fields)))
        _library.impl(name, run, "CompositeExplicitAutograd")
        packet = getattr(torch.ops.sparsetile, name)
        self._operator = packet.default
        torch.library.register_fake(packet.default, lambda *f: _as_returned(shapes(description(*f))), lib=_library)
        self._written = tuple(map(operation.fields.index, writes))
        torch.library.register_vmap(packet.default, self._map, lib=_library)
        if derivative is not None:
            torch.library.register_autograd(packet.default, self._backward, setup_context=self._save, lib=_library)
            eager, self._transformed = self._autograd_functions(operation)
            self.record = private.bare_apply(eager)
            """Runs an eager call as a node of autograd's graph. It takes `pick_inputs(call)`, and then a tuple of the
            call's entry, the call, the tensors that it has, and how many results are wanted."""
        if flops is not None:

            def count(counter: ModuleType) -> None:
                counter.register_flop_formula(packet, get_raw=True)(lambda *f, out_val: flops(description(*f)))

            when_imported("torch.utils.flop_counter", count)  # That module imports Triton.

    def call(self, call: Any) -> tuple[Tensor, ...]:
        """Runs a checked call through the dispatcher."""
        if self._derivative is None:
            return self._call_without_gradients(call)
        inputs = [call[at] for at in self._inputs]
        refuse_tangents(self._name, *inputs)
        if is_eager_transform() and (private.in_forward_mode() or needs_gradient(*inputs)):
            return _as_tuple(self._transformed.apply(*call))
        return _as_tuple(self._operator(*call))

    def _call_without_gradients(self, call: Any) -> tuple[Tensor, ...]:
        """The dispatcher resolves a lazily negated input, but cannot write back to one."""
        tensors = [x.detach() if x is not None and _is_tracked(x) else x for x in call[: self._tensor_fields]]
        written = () if torch.compiler.is_compiling() else self._written
        negated = {at: tensors[at] for at in written if tensors[at].is_neg()}
        for at, view in negated.items():
            tensors[at] = view.resolve_neg()
        results = _as_tuple(self._operator(*tensors, *call[self._tensor_fields :]))
        for at, view in negated.items():
            view.copy_(tensors[at])
        return results

    def _save(self, ctx: Any, inputs: Any, output: Any) -> Any:
        tensors, ctx.kept = self._derivative.save(self._description(*inputs), *_as_tuple(output))
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tensors

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {}
        if any(grad is not None for grad in grads):
            needed = [ctx.needs_input_grad[at] for at in self._inputs]
            gradients = self._derivative.differentiate(ctx.saved_tensors, ctx.kept, needed, *grads)
            found = dict(zip(self._inputs, gradients, strict=True))
        return tuple(found.get(at) for at in range(len(self._description._fields)))

    def _autograd_functions(self, operation: Any) -> tuple[Any, Any]:
        """`torch.func` needs a function with `setup_context`, and that kind is several times slower to call."""
        inputs, save, differentiate = self._derivative

        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
            entry, call, tensors, wanted = arguments[-1]
            results = operation._run(entry, call)
            if entry.kept is None:
                tensors, ctx.kept = save(operation._with_scalars(call, entry), *results)
                entry.kept = ctx.kept if type(save) is SaveAll else None
            else:
                tensors, ctx.kept = tensors + results, entry.kept
            ctx.save_for_backward(*tensors)
            ctx.set_materialize_grads(False)
            return results[:wanted]

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * (len(inputs) + 1)
            return *differentiate(ctx.saved_tensors, ctx.kept, ctx.needs_input_grad[:-1], *grads), None

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.save_for_forward(*self._save(ctx, inputs, output))  # Or `vmap` fails before `jvp` can say why.

        def jvp(ctx: Any, *tangents: Any) -> NoReturn:
            raise no_tangents(self._name)

        def function(**members: Any) -> Any:
            static = {name: staticmethod(member) if callable(member) else member for name, member in members.items()}
            return type("Sparsetile" + self._name.title().replace("_", ""), (torch.autograd.Function,), static)

        return function(forward=forward, backward=backward), function(
            forward=lambda *fields: self._operator(*fields),
            setup_context=setup_context,
            backward=self._backward,
            jvp=jvp,
            generate_vmap_rule=True,
        )

    def _map(self, info: Any, dims: tuple[int | None, ...], *fields: Any) -> tuple[Any, Any]:
        """One call for each entry of the mapped dimension."""
        if any(dims[at] is None for at in self._written):
            raise RuntimeError(f"under vmap, the tensors that {self._name} writes to must be mapped too")
        pairs = list(zip(fields, dims, strict=True))
        entries = [
            _as_tuple(self._operator(*[field if dim is None else field.select(dim, entry) for field, dim in pairs]))
            for entry in range(info.batch_size)
        ]
        results = [torch.stack(parts) for parts in zip(*entries, strict=True)]
        if not entries:
            entry = [x if dim is None else x.new_empty(x.shape[:dim] + x.shape[dim + 1 :]) for x, dim in pairs]
            results = [like.new_empty(0, *like.shape) for like in self._shapes(self._description(*entry))]
        return _as_returned(results), _as_returned([0] * len(results))  # type: ignore[list-item]


def no_tangents(operation: str) -> NotImplementedError:
    return NotImplementedError(f"sparsetile's {operation} has no forward-mode derivative; use backward")


def refuse_tangents(operation: str, *tensors: Tensor | None) -> None:
    """PyTorch would silently take a registered operator's forward-mode derivative to be zero.

    Under `torch.func` only an autograd function's `jvp` sees the tangents of every level, so it must refuse them there.
    """
    if not private.in_forward_mode() or is_eager_transform():
        return
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise no_tangents(operation)


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator for a helper that has no back ends. `run` serves every device, and `fake` gives empty results."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsetile::{name}", fake, lib=_library)
    return getattr(torch.ops.sparsetile, name).default
