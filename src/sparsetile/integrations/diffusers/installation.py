"""Puts a setting on one transformer, and takes it off again."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsetile.integrations._setting import device_of
from sparsetile.integrations.diffusers import parallel
from sparsetile.integrations.diffusers.adapter import Adapter
from sparsetile.integrations.diffusers.attention import Layer, Shares
from sparsetile.integrations.diffusers.layout import LayoutHooks, Pattern
from sparsetile.integrations.diffusers.processor import Route, twin_of
from sparsetile.integrations.diffusers.settings import Table

_ATTRIBUTE = "_sparsetile_settings"
"""Of a transformer: its installations, oldest first. Only the last one applies."""


def attention_layers(model: nn.Module, adapter: Adapter | None) -> list[list[Any]]:
    """Each layer's attention modules. Without an adapter, each module that uses diffusers' dispatcher is a layer."""
    if adapter is not None:
        return adapter.layers(model)
    layers = [[module] for module in model.modules() if _dispatches(getattr(module, "processor", None))]
    if not layers:
        raise TypeError(
            f"{type(model).__name__} has no attention processor that uses diffusers' attention dispatcher, "
            "so sparsetile cannot run its attention"
        )
    return layers


def hooks_of(module: nn.Module) -> dict[str, Any]:
    """diffusers' own, by name."""
    return getattr(getattr(module, "_diffusers_hook", None), "hooks", {})


def _class_of(processor: Any) -> Any:
    """A twin counts as the processor that it stands for."""
    return type(processor).__base__ if hasattr(processor, "sparsetile_names") else type(processor)


def _dispatches(processor: Any) -> bool:
    if not callable(processor):
        return False
    base = _class_of(processor)
    code = getattr(inspect.unwrap(base.__call__), "__code__", None)
    return hasattr(base, "_attention_backend") or "dispatch_attention_fn" in getattr(code, "co_names", ())


def _set_processor(module: Any, processor: Any) -> None:
    if hasattr(module, "set_processor"):
        module.set_processor(processor)
    else:
        module.processor = processor


class Installation:
    """Its constructor refuses what cannot run, and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        adapter: Adapter | None,
        layers: list[list[Any]],
        patterns: list[Pattern | None],
        precision: str | None,
        tables: Sequence[Table] = (),
        kind: type[Layer] = Layer,
    ) -> None:
        """`tables` holds the calibrated `top_p` of each module in `layers`."""
        self._model, self._adapter = model, adapter
        names = {module: f"{type(model).__name__}.{name}" for name, module in model.named_modules()}
        self.layers = [
            kind(names[modules[0]], pattern, precision, device_of(modules[0]))
            for modules, pattern in zip(layers, patterns, strict=True)
        ]
        pattern = next((pattern for pattern in patterns if pattern is not None), None)
        self._is_sparse = pattern is not None
        every = (module for modules in layers for module in modules)
        shares = {module: Shares(table, device_of(module)) for module, table in zip(every, tables, strict=False)}
        self._routes = {
            module: Route(layer, adapter, self._is_sparse, shares.get(module))
            for modules, layer in zip(layers, self.layers, strict=True)
            for module in modules
        }
        for module, route in self._routes.items():
            self._check(module, route)
        self._layout = None
        if adapter is not None and pattern is not None:
            self._layout = LayoutHooks(model, adapter, pattern, {names[module]: module for module in self._routes})
        self._hooks: list[RemovableHandle] = []
        self._swaps: list[tuple[Any, Any, Any]] = []

    def push(self) -> None:
        earlier = getattr(self._model, _ATTRIBUTE, ())
        if earlier:
            earlier[-1]._uninstall()
        self._install()
        setattr(self._model, _ATTRIBUTE, (*earlier, self))

    def remove(self) -> None:
        settings = getattr(self._model, _ATTRIBUTE, ())
        others = tuple(setting for setting in settings if setting is not self)
        if settings and settings[-1] is self:
            self._uninstall()
            if others:
                others[-1]._install()
        if others:
            setattr(self._model, _ATTRIBUTE, others)
        elif settings:
            delattr(self._model, _ATTRIBUTE)

    def _base(self, processor: Any) -> Any:
        """The class that runs in the processor's place."""
        base = _class_of(processor)
        if self._adapter is None or not self._is_sparse or self._knows(base):
            return base
        return self._adapter.stand_in() or base

    def _knows(self, base: type) -> bool:
        known = () if self._adapter is None else self._adapter.processors
        return base.__module__.startswith("diffusers.") and base.__name__ in known

    def _check(self, module: Any, route: Route) -> None:
        name, base = route.layer.name, self._base(module.processor)
        parallel.check_context(name, parallel.context_of(module.processor))
        if route.adapter is not None and route.has_layout and not self._knows(base):
            raise TypeError(
                f"{name} has the processor {base.__name__}, whose order of tokens is unknown; "
                f"sparse_attention needs {' or '.join(route.adapter.processors)}"
            )
        if getattr(base, "_attention_backend", None) == "flex":
            raise TypeError(f"{name} has the processor {base.__name__}, which runs only on FlexAttention")
        if any(getattr(hook, "skip_attention_scores", False) for hook in hooks_of(module).values()):
            raise ValueError(f"{name} has diffusers' skip_attention_scores, which replaces its attention too")

    def _install(self) -> None:
        self._hooks = [] if self._layout is None else self._layout.register()
        self._swaps = []
        for module, route in self._routes.items():
            base = self._base(module.processor)
            twin = twin_of(module.processor, base)
            self._swaps.append((module, module.processor, twin))
            module.sparsetile_route = route._replace(knows_processor=self._knows(base))
            _set_processor(module, twin)

    def _uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for module, own, twin in self._swaps:
            del module.sparsetile_route
            if module.processor is twin:
                _set_processor(module, own)
